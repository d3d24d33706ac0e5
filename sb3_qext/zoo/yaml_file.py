"""YAML as people type it."""

import os
import re
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    """PyYAML reads ``1e-3`` and ``None`` as text and ``010`` as 8, and lets a repeated key win in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"{key.value!r} is given twice, first on line {lines[key.value]}. Remove one."
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:  # neither quoted nor tagged
            if _DECIMAL.fullmatch(value):
                return "!decimal"
            if value == "None":
                return "tag:yaml.org,2002:null"
        return super().resolve(kind, value, implicit)


_DECIMAL = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?")


def _decimal(text: str) -> int | float:
    text = text.replace("_", "")
    if text.lstrip("+-").isdigit():
        return int(text)
    number = float(text)
    return int(number) if "e" in text.lower() and number.is_integer() and abs(number) < 2**53 else number


_Loader.add_constructor("!decimal", lambda _, node: _decimal(node.value))


def unquote_numbers(value: Any) -> Any:
    """Replace each string that spells a number, also inside dicts and lists."""
    if isinstance(value, dict):
        return {key: unquote_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [unquote_numbers(each) for each in value]
    return _decimal(value) if isinstance(value, str) and _DECIMAL.fullmatch(value) else value


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The content of a file. An error names the file and the line."""
    with open(path, "rb") as file:  # from bytes, PyYAML handles byte order marks and UTF-16
        try:
            return yaml.load(file, _Loader)
        except (yaml.YAMLError, ValueError) as error:
            file.seek(0)
            hint = "\nThe file holds a no-break space. Retype it." if "\xa0".encode() in file.read() else ""
            raise ValueError(f"Cannot read {path}: {error}{hint}") from None
