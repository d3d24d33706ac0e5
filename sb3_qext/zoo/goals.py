"""``GoalRelabelingBuffer`` for the Zoo's own algorithms."""

import functools
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext.replay.goal_buffer import GoalRelabelingBuffer
from sb3_qext.zoo.envs import SUCCESS_WRAPPER, appended

Configs = tuple[dict[str, Any], dict[str, Any]]

_NAMES = ("GoalRelabelingBuffer", "sb3_qext.GoalRelabelingBuffer")


class ConnectGoalBuffer(BaseCallback):
    """
    Hands the buffer the env, ``gamma`` and ``n_steps``, which SB3's agents keep to themselves.

    In ``replay_buffer_kwargs`` the env would be pickled with the model, and a tuned ``gamma`` would be missed.
    """

    def _on_training_start(self) -> None:
        model: Any = self.model
        buffer, given = model.replay_buffer, model.replay_buffer_kwargs
        buffer.set_env(given.get("env", model.env))
        buffer.gamma, buffer.n_steps = given.get("gamma", model.gamma), given.get("n_steps", model.n_steps)
        buffer.cut()  # a loaded buffer's last episodes do not go on in this env

    def _on_step(self) -> bool:
        return True


def with_goal_buffer(read_hyperparameters: Callable[[Any], Configs]) -> Callable[[Any], Configs]:
    """Extend the method of the Zoo's manager. A config that names another buffer passes untouched."""

    @functools.wraps(read_hyperparameters)
    def read(manager: Any) -> Configs:
        settings, saved = read_hyperparameters(manager)
        if settings.get("replay_buffer_class") in (*_NAMES, GoalRelabelingBuffer):
            # The Zoo evaluates the name where ours do not exist, and enjoy searches the saved one as a string.
            settings["replay_buffer_class"], saved["replay_buffer_class"] = GoalRelabelingBuffer, _NAMES[1]
            settings["callback"] = appended(settings.get("callback"), f"{__name__}.{ConnectGoalBuffer.__name__}")
            settings["env_wrapper"] = saved["env_wrapper"] = appended(settings.get("env_wrapper"), SUCCESS_WRAPPER)
        return settings, saved

    return read
