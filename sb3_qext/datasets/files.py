"""A dataset's files. None of them is ever unpickled."""

import contextlib
import importlib
import os
import pathlib
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from sb3_qext.core.files import atomic_writer
from sb3_qext.core.observations import ACTION_MASK, Arrays
from sb3_qext.datasets.columns import shown
from sb3_qext.datasets.spaces import Spaces, to_json
from sb3_qext.replay.logged import Steps

SUFFIXES = (".npz", ".hdf5", ".h5", ".csv")
# Other formats in which logs are often kept, with the readers that pandas has for them
_READERS = {".parquet": "parquet", ".feather": "feather", ".json": "json", ".xlsx": "excel", ".tsv": "table"}
_SPACES = ("observation_space", "action_space")
_FEWEST_COLUMNS = 4  # an observation, an action, a reward and an ending
_VERSION, _SUFFIX = re.compile(r"-v\d+$"), re.compile(r"\.[A-Za-z]\w*$")
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")


def is_file_name(source: Any) -> bool:
    """Whether this stands for a file, and not for the id of an env or of a Minari dataset."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    # An id may hold dots too, as in "module.name:Maze.small-v0".
    is_id = source in gym.registry or ":" in os.path.splitdrive(source)[1] or _VERSION.search(source)
    return source.lower().endswith(SUFFIXES) or (not is_id and bool(_SUFFIX.search(source)))


@contextlib.contextmanager
def opened(source: str | os.PathLike[str]) -> Iterator[Any]:
    """What a file or a Minari id holds: a :class:`LazyTable`, a DataFrame or a Minari dataset."""
    path = pathlib.Path(source).expanduser()
    if path.suffix.lower() not in SUFFIXES and os.path.isfile(f"{path}.npz"):  # as it was named when it was saved
        path = npz_path(path)
    suffix = path.suffix.lower()
    if isinstance(source, str) and _MINARI_ID.fullmatch(source) and not path.is_file():
        yield _optional("minari", f"The Minari dataset {source!r}").load_dataset(source)
    elif suffix in _READERS:
        raise ValueError(
            f"a {suffix} file is not opened here. Pass its DataFrame instead: pandas.read_{_READERS[suffix]}(path)."
        )
    elif suffix not in SUFFIXES:
        raise ValueError(
            f"it is neither a {', '.join(SUFFIXES)} file nor the id of a Minari dataset. A pickle is never opened, "
            "since it can run any code. If you trust the file, open it yourself and pass what it holds."
        )
    elif not path.is_file():
        raise FileNotFoundError(f"There is no dataset at {path.resolve()}.")
    elif suffix == ".csv":
        yield _read_csv(path)
    else:
        try:
            with _open_npz(path) if suffix == ".npz" else _open_hdf5(path) as table:
                yield table
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise ValueError(f"it is cut short, damaged or no {suffix} file ({error}).") from error


class LazyTable(Mapping[str, Any]):
    """The arrays of a file by name, each read only if it is asked for."""

    def __init__(self, names: list[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def npz_table(archive: np.lib.npyio.NpzFile) -> LazyTable:
    """The arrays of an open ``.npz`` file."""

    def read(name: str) -> np.ndarray:
        try:
            return archive[name]
        except ValueError as error:
            raise ValueError(
                f"its {name!r} cannot be read ({error}). A pickle is never opened, so save plain arrays of numbers: "
                "one row for each step, and the parts of a Dict under names such as 'observations/camera'."
            ) from error

    return LazyTable(archive.files, read)


def npz_path(path: str | os.PathLike[str]) -> pathlib.Path:
    """Where a dataset is written, if it is to have this name."""
    target = pathlib.Path(path).expanduser()
    if target.suffix.lower() in SUFFIXES[1:]:
        raise ValueError(f"A dataset is saved as a .npz file, but the path is {target}.")
    return target if target.suffix.lower() == ".npz" else target.with_name(f"{target.name}.npz")


def write_npz(path: str | os.PathLike[str], steps: Steps, spaces: Spaces) -> None:
    """Write D4RL's arrays, with the spaces as JSON."""
    successors, _, terminals = steps.outcomes(np.arange(len(steps.rewards)))
    timeouts = np.zeros_like(terminals)
    timeouts[steps.stops - 1] = ~steps.terminated & np.append(steps.begins[1:], True)
    arrays: dict[str, Any] = {"rewards": steps.rewards, "terminals": terminals, "timeouts": timeouts}
    if steps.begins.any() and not steps.begins.all():  # or else each gap in an episode would begin a new one
        arrays["episodes"] = steps.begins.cumsum().repeat(steps.lengths)
        arrays["steps"] = np.arange(len(steps.rewards)) + np.arange(len(steps.stops)).repeat(steps.lengths)
    arrays |= _named("actions", steps.actions)
    arrays |= _named("infos", {name: each for name, each in steps.infos.items() if each.dtype != object})
    arrays |= state_columns(steps.observations, successors)
    arrays.pop("infos/action_mask", None)  # those are the successors' masks, and would be read as the steps' own
    arrays |= dict(zip(_SPACES, map(to_json, spaces), strict=True))
    has_images = any(each.ndim > 2 for each in steps.observations.values())  # floats hardly shrink
    with atomic_writer(path) as file:
        (np.savez_compressed if has_images else np.savez)(file, **arrays)


def state_columns(observations: Arrays, successors: Arrays) -> Arrays:
    """Both kinds of state and their masks, under the names of a table."""
    columns = {}
    for prefix, states in {"": dict(observations), "next_": dict(successors)}.items():
        if ACTION_MASK in states:
            columns[f"{prefix}action_masks"] = states.pop(ACTION_MASK)
        columns |= _named(f"{prefix}observations", states)
    return columns


def _named(field: str, parts: Arrays) -> Arrays:
    return {f"{field}/{path}" if path else field: array for path, array in parts.items()}


def _read_csv(path: pathlib.Path) -> pd.DataFrame:
    advice = (
        "A CSV file needs the names of its columns in its first line, commas between cells, and decimal points. "
        "Open any other with pandas.read_csv(path, sep=..., decimal=..., skiprows=...), and pass the DataFrame."
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop the cells that have no name
        try:
            frame = pd.read_csv(path, index_col=False, skipinitialspace=True, low_memory=False)
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            raise ValueError(f"{str(error).strip().rstrip('.')}. {advice}") from error
    if len(names := [name for name in frame.columns if not name.startswith("Unnamed: ")]) < _FEWEST_COLUMNS:
        raise ValueError(f"its first line names only the columns {shown(names)}. {advice}")
    return frame.dropna(how="all")  # spreadsheets leave empty rows


@contextlib.contextmanager
def _open_npz(path: pathlib.Path) -> Iterator[LazyTable]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        yield npz_table(archive)


@contextlib.contextmanager
def _open_hdf5(path: pathlib.Path) -> Iterator[LazyTable]:
    h5py = _optional("h5py", "An HDF5 file")
    with h5py.File(path, "r") as file:
        if "episode_0" in file:
            raise ValueError(
                "it is a part of a Minari dataset. Give that dataset's id, or minari.MinariDataset(folder)."
            )
        names: list[str] = []
        file.visititems(lambda name, node: names.append(name) if isinstance(node, h5py.Dataset) else None)
        yield LazyTable(names, lambda name: file[name][()])


def _optional(module: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{what} needs the extra 'offline': pip install '.[offline]' in the checkout.") from error
