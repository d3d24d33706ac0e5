"""All that a learner does with its buffer besides drawing from it, for our classes, SB3's and a user's alike."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_qext.core.arguments import check_names, option_names
from sb3_qext.core.infos import ArrayInfos
from sb3_qext.core.observations import ACTION_MASK, Arrays, subspaces, unkeyed
from sb3_qext.replay.buffer import StepBuffer
from sb3_qext.replay.goal_buffer import GoalRelabelingBuffer
from sb3_qext.replay.goals import stack_options
from sb3_qext.replay.logged import Block
from sb3_qext.replay.memory import check_fits
from sb3_qext.replay.sources import SAMPLING_METHODS, Needs, overridden_methods

# The arguments of a buffer that a model supplies
_FROM_THE_ENV = {"observation_space", "action_space", "n_envs"}
_FROM_THE_MODEL = {"buffer_size", "device", "optimize_memory_usage", "n_steps", "gamma"}


def check_buffer_options(buffer_class: Any, kwargs: dict[str, Any], needs: Needs, owner: str) -> None:
    """
    Refuse a ``replay_buffer_class`` or ``replay_buffer_kwargs`` that cannot work.

    :param owner: The name of the model's class
    """
    if not (isinstance(buffer_class, type) and issubclass(buffer_class, ReplayBuffer)):
        raise ValueError(f"replay_buffer_class must be a subclass of ReplayBuffer, but got {buffer_class!r}.")
    _check_serves(buffer_class, needs)
    if issubclass(buffer_class, StepBuffer):
        if misplaced := _FROM_THE_MODEL & kwargs.keys():
            raise ValueError(f"Pass {min(misplaced)} to {owner}, not in replay_buffer_kwargs.")
        check_names(kwargs, set(option_names(buffer_class)) - _FROM_THE_ENV - _FROM_THE_MODEL, "replay_buffer_kwargs")


def make_buffer(
    buffer_class: Any,
    buffer_size: int,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    *,
    device: th.device,
    n_envs: int,
    optimize_memory_usage: bool,
    gamma: float,
    n_steps: int,
    env: VecEnv | None,
    stacks: dict[str, tuple[int, int]],
    kwargs: dict[str, Any],
) -> ReplayBuffer | None:
    """
    A new buffer, or ``None`` for a class that allocates at once while there is no env to fill it.

    Ours take a seed from NumPy's global generator.

    :param stacks: The depth and axis of each key that is a stack of frames
    """
    if issubclass(buffer_class, GoalRelabelingBuffer):
        kwargs = stack_options(stacks) | kwargs
    if issubclass(buffer_class, StepBuffer):
        kwargs = kwargs | {"gamma": gamma, "n_steps": n_steps}
    elif env is None:
        return None
    elif issubclass(buffer_class, HerReplayBuffer):
        kwargs = kwargs | {"env": env}
    if buffer_class.__module__.startswith("stable_baselines3."):  # a user's own class may keep less in memory
        # SB3's buffers only warn, and the system ends the process once they have filled up.
        size = sum(math.prod(each.shape) * each.dtype.itemsize for each in subspaces(observation_space).values())
        needed = buffer_size * size * (1 if optimize_memory_usage else 2)
        check_fits(buffer_size, needed, remedy=f"use the default buffer, which is smaller than {buffer_class.__name__}")
    buffer = buffer_class(
        buffer_size,
        observation_space,
        action_space,
        device=device,
        n_envs=n_envs,
        optimize_memory_usage=optimize_memory_usage,
        **kwargs,
    )
    connect_env(buffer, env, kwargs)  # so that check_buffer() knows what it can judge
    return buffer


def check_buffer(buffer: ReplayBuffer, needs: Needs) -> None:
    """Refuse a buffer that a model with these needs cannot train from."""
    _check_serves(buffer, needs)
    if isinstance(buffer, GoalRelabelingBuffer):
        buffer.expect_rewards(needs.rewards)
    if isinstance(buffer, StepBuffer) and buffer.size() and (ACTION_MASK in buffer.layouts) != needs.masks:
        has, lacks = ("env", "buffer") if needs.masks else ("buffer", "env")
        raise ValueError(f"The {has} has action masks, and the {lacks} has none.")


def attach_buffer(
    buffer: ReplayBuffer, env: VecEnv | None, stacks: dict[str, tuple[int, int]], mask_size: int, kwargs: dict[str, Any]
) -> None:
    """
    Fit a buffer to an env. Either may be new, so no stored trajectory goes on.

    :param stacks: The depth and axis of each key that is a stack of frames
    :param mask_size: The length of the action mask that comes with each observation, or 0
    :param kwargs: The model's ``replay_buffer_kwargs``, which may name another env to judge goals
    """
    if isinstance(buffer, StepBuffer) and not buffer.size():
        buffer.describe(stacks, mask_size)
    connect_env(buffer, env, kwargs)
    cut_trajectories(buffer)


def connect_env(buffer: ReplayBuffer, env: VecEnv | None, kwargs: dict[str, Any]) -> None:
    """Give a goal buffer the env that judges its goals, which neither a file nor a copy of it holds."""
    if env is not None and isinstance(buffer, GoalRelabelingBuffer):
        buffer.set_env(kwargs.get("env") or env)
    elif env is not None and isinstance(buffer, HerReplayBuffer):
        buffer.env = env


def check_memory(buffer: ReplayBuffer | None) -> None:
    """Refuse a buffer of ours that would outgrow the free memory. :func:`make_buffer` has checked SB3's."""
    if isinstance(buffer, StepBuffer):
        buffer.check_memory()


def takes_arrays(buffer: ReplayBuffer) -> bool:
    """Whether :func:`add_step` may give this buffer :class:`ArrayInfos`."""
    return type(buffer) is StepBuffer and "add" not in vars(buffer)


def add_step(
    buffer: Any,
    observation: Arrays,
    successor: Arrays,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    infos: Any,
    greedy: np.ndarray | bool = False,
) -> None:
    """Add one step of every env. The buffer gets observations in SB3's form, unless action masks come with them."""
    before: Any = observation
    after: Any = successor
    if not isinstance(infos, ArrayInfos) and ACTION_MASK not in observation:
        before, after = unkeyed(observation), unkeyed(successor)
    if greedy is False or not isinstance(buffer, StepBuffer):
        buffer.add(before, after, actions, rewards, dones, infos)
        return
    buffer.adding_greedy = greedy  # a subclass's add() has SB3's arguments, and no room for one more
    try:
        buffer.add(before, after, actions, rewards, dones, infos)
    finally:
        buffer.adding_greedy = False


def forget_greedy(buffer: ReplayBuffer) -> None:
    """The stored actions were another model's choices, so none counts as greedy for this one."""
    if isinstance(buffer, StepBuffer) and buffer.size():
        buffer.store.fields["greedy"].array[: len(buffer.store)] = False


def cut_trajectories(buffer: ReplayBuffer) -> None:
    """End every running episode of a buffer as a truncation."""
    if isinstance(buffer, StepBuffer):
        buffer.cut()
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns of exactly what is wanted
            buffer.truncate_last_trajectory()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1
    elif buffer.optimize_memory_usage and buffer.size():
        # The next observation will overwrite this step's successor, so SB3 too ends it as a termination.
        buffer.dones[buffer.pos - 1] = 1


def add_log(buffer: ReplayBuffer, blocks: Iterable[Block], n_rows: int) -> None:
    """Add so many rows of logged steps. Our buffers grow by them and keep them, and others must have the room."""
    if not isinstance(buffer, StepBuffer):
        if (needed := buffer.size() + n_rows) > buffer.buffer_size:
            raise ValueError(
                f"The dataset's {n_rows * buffer.n_envs:,} steps would push others out of the buffer. "
                f"Raise buffer_size to {needed * buffer.n_envs:,} or more."
            )
        cut_trajectories(buffer)
        _add_each_row(buffer, blocks)
        return
    with buffer.adding_log(n_rows):
        if overridden_methods(buffer) & {"add", "_add"}:  # a user's own must see every step
            _add_each_row(buffer, blocks)
        else:
            for block in blocks:
                buffer.add_block(block)


def _add_each_row(buffer: ReplayBuffer, blocks: Iterable[Block]) -> None:
    for block in blocks:
        for row in block.rows():
            add_step(buffer, *row)


def _check_serves(buffer: Any, needs: Needs) -> None:
    """Refuse what cannot come through the ``sample()`` of this buffer or class, where SB3 would ignore it."""
    cls = buffer if isinstance(buffer, type) else type(buffer)
    ours = issubclass(cls, StepBuffer)
    wanted = {
        f"n_steps={needs.n_steps}": needs.n_steps > 1 and not ours,
        "prioritized_replay": needs.priority_alpha is not None,
        "sequences": needs.sequences,
        "action masks": needs.masks,
        "goals without rewards": not needs.rewards,
    }
    if not (missing := " or ".join(name for name, on in wanted.items() if on)):
        return
    if not ours:
        raise ValueError(
            f"{cls.__name__} cannot serve {missing}. "
            "Use the default buffer, or GoalRelabelingBuffer for hindsight replay."
        )
    if methods := overridden_methods(buffer) & SAMPLING_METHODS:
        raise ValueError(
            f"{cls.__name__} overrides {min(methods)}(), whose result cannot serve {missing}. "
            "Override draw() instead, which keeps every feature."
        )
