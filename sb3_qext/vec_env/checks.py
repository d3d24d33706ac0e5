"""What an env gives is checked before anything learns from it."""

from typing import Any

import numpy as np

from sb3_qext.core.infos import ended_envs
from sb3_qext.core.observations import Arrays, all_finite, keyed, non_finite


class BadStepError(ValueError):
    """An env gave something that must not be learned from. The learner adds the step's number."""

    def __init__(self, env: int, what: str) -> None:
        super().__init__(f"Env {env} gave {what}")


def check_finite(values: Arrays, what: str, env: int | None = None) -> None:
    """
    Raise :class:`BadStepError` for a NaN or an infinity.

    :param env: The env that the values belong to; by default their first axis runs over envs
    """
    for key, array in values.items():
        if not all_finite(array):
            culprit = int(np.argwhere(non_finite(array))[0, 0]) if env is None else env
            raise BadStepError(culprit, f"a non-finite {what}" + (f" under {key!r}" if key else ""))


def final_observations(dones: np.ndarray, infos: list[dict[str, Any]]) -> dict[int, Arrays]:
    """The last observation of each episode that has just ended, by env."""
    finals = {}
    for env in ended_envs(dones):
        if (final := infos[env].get("terminal_observation")) is not None:
            finals[env] = {key: np.asarray(value) for key, value in keyed(final).items()}
            check_finite(finals[env], "final observation", env)
        elif infos[env].get("TimeLimit.truncated"):
            raise BadStepError(env, "no info['terminal_observation'] to bootstrap from at a time limit")
    return finals
