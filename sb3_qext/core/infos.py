"""The infos of a step: as SB3 has them, with a dict for each env, or as arrays over all envs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_qext.core.observations import Arrays, unkeyed

Infos = list[dict[str, Any]]


@dataclass(slots=True)
class ArrayInfos:
    """
    All that a learner reads of a step's infos. It stands in for them only where no code of the user's can see them.

    :param timeouts: Where a time limit has ended an episode
    :param finals: The observations before any reset. The rows of the episodes that have ended are their final ones.
    :param episodes: Each ``info["episode"]``, in the order of the envs
    :param successes: The ``info["is_success"]`` of each episode that has ended with one
    """

    timeouts: np.ndarray
    finals: Arrays
    episodes: Sequence[dict[str, Any]] = ()
    successes: Sequence[Any] = ()

    def __getitem__(self, env: int) -> dict[str, Any]:
        """The info of an env whose episode has ended."""
        final = unkeyed({key: rows[env] for key, rows in self.finals.items()})
        return {"TimeLimit.truncated": bool(self.timeouts[env]), "terminal_observation": final}


def ended_envs(dones: Any) -> list[int]:
    """The envs whose episode has ended. With few envs there is mostly none, which the bytes tell soonest."""
    dones = np.asarray(dones)
    return dones.ravel().nonzero()[0].tolist() if dones.tobytes().lstrip(b"\0") else []


def timed_out(dones: np.ndarray, infos: Infos | ArrayInfos) -> np.ndarray:
    """Where a time limit has ended an episode."""
    if isinstance(infos, ArrayInfos):
        return infos.timeouts
    timeouts = np.zeros(len(dones), bool)
    for env in ended_envs(dones):
        timeouts[env] = bool(infos[env].get("TimeLimit.truncated"))
    return timeouts
