"""A model's replay buffer in a file, which says which model saved it, and when."""

import warnings
from typing import Any

from stable_baselines3.common.buffers import ReplayBuffer

from sb3_qext.core.files import PathOrFile
from sb3_qext.replay import access
from sb3_qext.replay.files import check_loaded_buffer, load_buffer, save_buffer


def write_buffer(model: Any, path: PathOrFile, step: int) -> None:
    """Save the buffer of a model that has made so many env steps."""
    if model.replay_buffer is None:
        raise ValueError("There is no replay buffer to save, since the model has no env.")
    save_buffer(model.replay_buffer, path, {"algorithm": model.algorithm, "num_timesteps": step})


def read_buffer(model: Any, path: PathOrFile, step: int) -> ReplayBuffer:
    """A saved buffer, if a model that has made so many env steps can train from it."""

    def check(buffer: ReplayBuffer) -> None:
        spaces = model.observation_space, model.policy.actions.space
        check_loaded_buffer(buffer, model.replay_buffer_class, *spaces, model.n_envs)
        model._check_buffer(buffer)
        if model.env is not None:
            access.check_memory(buffer)  # it keeps its saved size, and this machine may be smaller

    buffer, saved_by = load_buffer(path, check)
    if step and saved_by.get("algorithm") == model.algorithm and saved_by["num_timesteps"] != step:
        message = f"{path} was saved at step {saved_by['num_timesteps']}, and the model at step {step}."
        warnings.warn(message, stacklevel=3)
    if (saved_by.get("algorithm"), saved_by.get("num_timesteps")) != (model.algorithm, step):
        access.forget_greedy(buffer)
    buffer.device = model.device
    return buffer
