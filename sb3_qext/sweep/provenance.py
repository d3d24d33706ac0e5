"""Notes the code that a run has imported, and tells later whether it has changed."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path

#: For each module or installed package, its file and its digest or version
Code = dict[str, list[str]]

_NOT_NOTED = ("__", "sb3_qext.sweep")


def note_imports(code: Code, started: float) -> None:
    """Add the modules that this process has imported since ``started``. What ``code`` holds already stays."""
    for name, module in sys.modules.copy().items():
        top = name.partition(".")[0]
        if name in code or top in sys.stdlib_module_names or name.startswith(_NOT_NOTED):
            continue
        file = getattr(module, "__dict__", {}).get("__file__")  # asked for an attribute, a lazy module would load
        if isinstance(file, str) and (version := _version(name, file)):
            code.setdefault(top, [file, version])
        elif isinstance(file, str) and file == module_file(name):  # generated modules cannot be found by their names
            edited = Path(file).stat().st_mtime > started
            code[name] = [file, "edited during the run" if edited else _digest(file)]


def change_finder() -> Callable[[Code], list[str]]:
    """A function that lists what of a run's code would now be different. It looks at each module once."""
    state = functools.cache(_present_state)

    def changes(code: Code) -> list[str]:
        if not code:  # the run is from a release that noted nothing
            return ["sb3_qext"]
        return [name for name, (file, noted) in code.items() if state(name, file) not in (noted, None)]

    return changes


def _present_state(name: str, noted_file: str) -> str | None:
    """``None`` if this machine lacks the module, and so cannot judge it."""
    file = module_file(name)
    if file is None and _is_installed(noted_file):  # such as a package that Ray brings along for its workers
        return None
    file = file or noted_file  # the run may have extended its own search path
    return (_version(name, file) or _digest(file)) if Path(file).is_file() else None


def module_file(name: str) -> str | None:
    """The file that importing ``name`` would run. Nothing is imported."""
    top, *parts = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
        for part in parts:
            spec = spec and PathFinder.find_spec(f"{spec.name}.{part}", list(spec.submodule_search_locations or ()))
    except (ImportError, KeyError, ValueError):
        return None
    return spec.origin if spec and spec.has_location else None


def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]


def _version(name: str, file: str) -> str | None:
    return _releases().get(name.partition(".")[0]) if _is_installed(file) else None


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def _releases() -> dict[str, str]:
    """The version of each package from an index. One installed from a folder or from Git can change under a version."""
    indexed = (each for each in importlib.metadata.distributions() if each.read_text("direct_url.json") is None)
    # The first on the path is the one in use. A build's label, as in 2.13.0+cpu, differs between a cluster's machines.
    versions = {each.name: each.version.partition("+")[0] for each in reversed(list(indexed))}
    owners = importlib.metadata.packages_distributions().items()
    return {top: " ".join(sorted({versions[n] for n in names})) for top, names in owners if set(names) <= set(versions)}
