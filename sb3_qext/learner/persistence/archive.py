"""A model's file: SB3's zip archive with a header, and a named state. docs/files.md describes the format."""

import base64
import functools
import io
import json
import re
import sysconfig
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import stable_baselines3
import torch as th
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.utils import get_device, get_system_info

from sb3_qext.core.files import FORMAT_VERSION, PathOrFile, atomic_writer, check_format_version, reading
from sb3_qext.learner.persistence import format_1

State = dict[str, Any]

_HEADER, _STATE, _SYSTEM = "sb3_qext.json", "data", "system_info.txt"
_VARIABLES = "pytorch_variables"
#: Arguments, spaces and a user's own attributes are saved under their public names, and SB3's private ones under these
SAVED_NAMES = {
    "_current_progress_remaining": "state/progress_remaining",
    "_episode_num": "state/n_episodes",
    "_last_episode_starts": "state/last_episode_starts",
    "_last_obs": "state/last_observation",
    "_last_original_obs": "state/last_raw_observation",
    "_n_updates": "state/n_updates",
    "_num_timesteps_at_start": "state/first_step",
    "_stats_window_size": "state/stats_window_size",
    "_total_timesteps": "state/planned_steps",
}


class SavedModel(NamedTuple):
    """
    :param header: The ``algorithm``, the ``format_version``, and the names of the ``optimized`` parameters, by group.
        It is empty for a file of SB3's own.
    :param state: By saved name
    :param parameters: The state dicts of the policy and of the optimiser
    :param variables: Any tensors that a subclass saves, as in SB3
    """

    header: dict[str, Any]
    state: State
    parameters: dict[str, Any]
    variables: dict[str, Any]


def write_model(path: PathOrFile, saved: SavedModel) -> None:
    """An older file at ``path`` stays until the new one is whole."""
    entries = ",\n".join(f"{json.dumps(name)}: {_as_json(each)}" for name, each in saved.state.items())
    texts = {
        _HEADER: json.dumps(saved.header | {"format_version": FORMAT_VERSION, "saved_at": time.time()}),
        _STATE: f"{{\n{entries}\n}}",
        _SYSTEM: _system_info(),
        "_stable_baselines3_version": stable_baselines3.__version__,
    }
    with atomic_writer(path, ".zip") as file, zipfile.ZipFile(file, "w") as archive:
        for name, text in texts.items():
            archive.writestr(name, text)
        for name, tensors in (saved.parameters | ({_VARIABLES: saved.variables} if saved.variables else {})).items():
            # Torch writes many small pieces, and the archive is slow to take each.
            with io.BufferedWriter(archive.open(f"{name}.pth", "w", force_zip64=True), 2**16) as part:
                th.save(tensors, part)


def read_model(
    path: PathOrFile,
    device: th.device | str = "cpu",
    custom_objects: State | None = None,
    print_system_info: bool = False,
    load_state: bool = True,
    accept: Callable[[SavedModel], SavedModel] = lambda saved: saved,
) -> SavedModel:
    """
    Check every part of a file, and return its content in the current format.

    :param custom_objects: By attribute, what to take in place of the saved value
    :param load_state: Without it, nothing is unpickled
    :param accept: Converts or refuses the content. Its ``ValueError`` is given the file's name.
    """
    if print_system_info:
        print("== CURRENT SYSTEM INFO ==")
        get_system_info()
    with reading(path, "zip") as file:
        parts = _intact_parts(file)
        header = json.loads(parts.get(_HEADER, "{}"))
        check_format_version(version := header.get("format_version", 0))
        if print_system_info:
            print("== SAVED MODEL SYSTEM INFO ==", parts.get(_SYSTEM, b"unknown").decode(), sep="\n")
        state = None
        if load_state and _STATE in parts:
            replacements = (custom_objects or {}) | to_saved_names(custom_objects or {})
            if version == 1:
                replacements |= format_1.moved_objects(json.loads(parts[_STATE]), replacements)
            replacements = _without_foreign_bytecode(parts, replacements)
            state = json_to_data(parts[_STATE].decode(), replacements)
        parameters = {
            name.removesuffix(".pth"): th.load(io.BytesIO(parts.pop(name)), get_device(device), weights_only=True)
            for name in list(parts)
            if name.endswith(".pth")
        }
        variables = parameters.pop(_VARIABLES, None)
        if version == 1:
            state = state and format_1.migrate_state(state)
        return accept(SavedModel(header, to_saved_names(state or {}), parameters, variables or {}))


def read_state(path: PathOrFile) -> State:
    """The named state in a model's file, without building the model."""
    return read_model(path).state


def saved_at(path: Path) -> float:
    """When a model was saved, in seconds since the epoch. A file's own time lags the clock, and copies change it."""
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(_HEADER))["saved_at"]


def to_saved_names(attributes: State) -> State:
    """From a model's attributes to a file's names."""
    return {SAVED_NAMES.get(name, name): value for name, value in attributes.items()}


def to_attributes(state: State) -> State:
    """From a file's names to a model's attributes, without the state of its parts."""
    attributes = {attribute: state[name] for attribute, name in SAVED_NAMES.items() if name in state}
    return attributes | {name: value for name, value in state.items() if "/" not in name and name != "normalization"}


def _without_foreign_bytecode(parts: dict[str, bytes], replacements: State) -> State:
    """
    Replacements under which no other Python's bytecode is unpickled, since running it crashes the process.

    The learning rate's schedule is made again anyway. Any other such entry must be among the given ones.
    """
    saved = re.search(r"Python: (\d+\.\d+)", parts.get(_SYSTEM, b"").decode())
    if saved is None or saved[1] == sysconfig.get_python_version():
        return replacements
    foreign = {
        name
        for name, entry in json.loads(parts[_STATE]).items()
        if isinstance(entry, dict) and b"CodeType" in base64.b64decode(entry.get(":serialized:", ""))
    }
    replacements = replacements | dict.fromkeys(foreign & {"lr_schedule"})
    if names := sorted(foreign - replacements.keys()):
        arguments = ", ".join(f"{name}=..." for name in names)
        raise ValueError(
            f"its {names[0]} holds code that was saved by value, which only Python {saved[1]} can run. "
            f"Give it again, as in load(path, custom_objects=dict({arguments}))."
        )
    return replacements


def _as_json(value: Any) -> str:
    """As SB3 writes it, but without its slow copy of each pickled object's attributes as text, which nothing reads."""
    try:
        return json.dumps(value)
    except TypeError:
        pickled = base64.b64encode(cloudpickle.dumps(value)).decode()
        return json.dumps({":type:": str(type(value)), ":serialized:": pickled})


@functools.cache
def _system_info() -> str:
    return get_system_info(print_info=False)[1]


def _intact_parts(file: Any) -> dict[str, bytes]:
    """The content of a zip archive, by name. Reading a part checks its CRC-32."""
    parts = {}
    try:
        with zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read())) as archive:
            for part in archive.infolist():
                try:
                    parts[part.filename] = archive.read(part)
                except zipfile.BadZipFile as error:
                    raise zipfile.BadZipFile(f"its part {part.filename!r} is damaged") from error
    except (RuntimeError, OSError, OverflowError, ValueError, zlib.error) as error:  # from a damaged directory
        raise zipfile.BadZipFile(error) from error
    return parts
