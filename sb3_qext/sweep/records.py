"""The records that a sweep keeps in the folder of a run, and that a report reads."""

import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from sb3_qext.core.files import atomic_writer
from sb3_qext.learner.persistence.archive import to_saved_names
from sb3_qext.sweep.provenance import Code

#: The folder, inside a log folder, of the runs that are not whole
UNFINISHED = "unfinished"


@dataclass
class _JsonFile:
    name: ClassVar[str]

    def write(self, folder: Path) -> None:
        with atomic_writer(folder / self.name) as file:
            file.write(json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """``None`` if the folder has no such file that can be read."""
        try:
            return cls(**json.loads((folder / cls.name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


@dataclass(kw_only=True)
class Progress(_JsonFile):
    """
    What is known of a run while it is unfinished.

    :param parts: For each process that trained it: its first ``step``, when it ``started`` in seconds since the epoch,
        the ``seconds`` that the run had taken by then, and whether it ``lost_buffer``
    """

    name = "progress.json"
    parts: list[dict[str, Any]] = field(default_factory=list)
    code: Code = field(default_factory=dict)


@dataclass
class Record(Progress):
    """
    Only a whole run has one. docs/sweeps.md describes its fields.

    :param key: That of the job, by which a sweep knows its own runs
    """

    name = "run.json"
    key: str
    algo: str
    env: str
    seed: int
    steps: int
    started: float
    wall_time: float
    returns: list[float]
    success_rate: float | None


def saved_steps(model: Path) -> tuple[int, int, int]:
    """The steps at which a model's training began, at which it was saved, and at which it was planned to end."""
    try:
        with zipfile.ZipFile(model) as archive:
            state = to_saved_names(json.loads(archive.read("data")))  # SB3's files have the attributes' names
        return state.get("state/first_step", 0), state["num_timesteps"], state["state/planned_steps"]
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{model} cannot be read ({error!r}). Delete it.") from error
