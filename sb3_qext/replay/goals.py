"""Where an observation keeps its goals, and who judges whether one is reached."""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_qext.core.arguments import COUNT, Range
from sb3_qext.core.observations import WHOLE, Observations, subspaces

GoalSlice = slice | tuple[int, int] | list[int] | None

_LAYOUTS = (
    "Two layouts are accepted: a Dict with Box entries 'achieved_goal' and 'desired_goal' of one shape, beside "
    "'observation'; or a flat Box [state, goal], with replay_buffer_kwargs=dict(state_dim=..., goal_slice=(start, "
    "stop)), where state[start:stop] is the achieved goal."
)


def reported_success(info: Mapping[str, Any]) -> bool | None:
    """Whether the env says that its goal is reached, under SB3's name or the mazes'; ``None`` if it does not say."""
    success = info.get("is_success", info.get("success"))
    return None if success is None else bool(success)


class _Frames:
    """
    Takes apart the arrays of one key, each of which is a stack of frames with the newest last.

    :param axis: Of ``shape``, the one along which the frames lie
    """

    def __init__(self, shape: tuple[int, ...], n_stack: int, axis: int) -> None:
        self.n_stack = COUNT.check("n_stack", n_stack)
        self._axis = Range(-len(shape), len(shape) - 1, whole=True).check("stack_axis", axis) % len(shape) - len(shape)
        self._length, left_over = divmod(shape[self._axis], self.n_stack)
        if left_over:
            raise ValueError(f"An observation of shape {shape} does not hold {n_stack} frames along axis {axis}.")
        # Gymnasium's wrapper stacks on a new first axis. Three axes are an image's own, which the first belongs to.
        self._has_own_axis = n_stack > 1 and self._length == 1 and -self._axis == len(shape) not in (1, 3)
        #: That of one frame
        self.shape = self.newest(np.empty(shape, bool)).shape

    def frame[ArrayT: (np.ndarray, th.Tensor)](self, stack: ArrayT, number: int) -> ArrayT:
        place = number if self._has_own_axis else slice(number * self._length, (number + 1) * self._length)
        return stack[(..., place, *[slice(None)] * (-1 - self._axis))]

    def newest[ArrayT: (np.ndarray, th.Tensor)](self, stack: ArrayT) -> ArrayT:
        return stack if self.n_stack == 1 else self.frame(stack, self.n_stack - 1)

    def join(self, frames: list[th.Tensor]) -> th.Tensor:
        return (th.stack if self._has_own_axis else th.cat)(frames, self._axis)


class GoalLayout:
    """
    Gymnasium's goal Dict, or a flat ``[state, goal]`` vector. In a stack of frames, the goals are the newest frame's.

    :param state_dim: In a flat vector, the length of the state
    :param goal_slice: In a flat vector, the part of the state that is the achieved goal; by default all of it
    :param n_stack: The number of frames in an observation
    :param stack_axis: The axis along which they lie
    """

    def __init__(
        self,
        space: spaces.Space,
        state_dim: int | None = None,
        goal_slice: GoalSlice = None,
        n_stack: int = 1,
        stack_axis: int = -1,
    ) -> None:
        is_flat = state_dim is not None or goal_slice is not None
        self.achieved_key, self.desired_key = (WHOLE, WHOLE) if is_flat else ("achieved_goal", "desired_goal")
        achieved, desired = map(subspaces(space).get, (self.achieved_key, self.desired_key))
        no_goals = ValueError(f"Found no goals in the observation space {space}. {_LAYOUTS}")
        if achieved is None or desired is None or not achieved.shape or achieved.shape != desired.shape:
            raise no_goals
        self._frames = _Frames(achieved.shape, n_stack, stack_axis)
        #: That of one goal
        self.shape: tuple[int, ...] = self._frames.shape
        self.state_dim, self.achieved_part, self.desired_part = state_dim, slice(None), slice(None)
        if is_flat:
            if not (isinstance(space, spaces.Box) and len(self.shape) == 1 and state_dim is not None):
                raise no_goals
            self._divide(COUNT.check("state_dim", state_dim), goal_slice)
        #: The arguments that give this layout again, in one form
        self.options: dict[str, Any] = {"n_stack": n_stack, "stack_axis": stack_axis} if n_stack > 1 else {}
        if is_flat:
            self.options |= {"state_dim": self.state_dim, "goal_slice": self.achieved_part}

    def _divide(self, state_dim: int, goal_slice: GoalSlice) -> None:
        """Find the parts of a flat vector."""
        if isinstance(goal_slice, list | tuple) and len(goal_slice) == 2:
            goal_slice = slice(*goal_slice)
        if not isinstance(goal_slice, slice | None):
            raise ValueError(f"goal_slice must be a slice or a pair (start, stop), but got {goal_slice!r}.")
        self.state_dim, self.desired_part = state_dim, slice(state_dim, None)
        self.achieved_part = slice(*(goal_slice or slice(None)).indices(state_dim))
        if self.achieved_part.step < 0:
            raise ValueError(f"goal_slice must run forwards, but got {goal_slice!r}.")
        (length,), goal_length = self.shape, len(range(state_dim)[self.achieved_part])
        if goal_length == 0 or state_dim + goal_length != length:
            raise ValueError(
                f"state_dim={state_dim} and a goal_slice of {goal_length} numbers do not add up to the "
                f"observation's {length}. {_LAYOUTS}"
            )
        self.shape = (goal_length,)

    @property
    def n_stack(self) -> int:
        """The number of frames in an observation."""
        return self._frames.n_stack

    def achieved[ArrayT: (np.ndarray, th.Tensor)](self, observation: dict[str, ArrayT]) -> ArrayT:
        """The goal that has been reached."""
        return self._frames.newest(observation[self.achieved_key])[..., self.achieved_part]

    def desired[ArrayT: (np.ndarray, th.Tensor)](self, observation: dict[str, ArrayT]) -> ArrayT:
        """The goal that should be reached."""
        return self._frames.newest(observation[self.desired_key])[..., self.desired_part]

    def with_goal(self, observation: Observations, goals: th.Tensor, keep_blanks: bool = True) -> Observations:
        """
        ``observation`` with these desired goals.

        :param keep_blanks: Whether the frames of a stack that are from before the episode, and all zeros, stay so
        """
        frames, stack = self._frames, observation[self.desired_key]
        changed = [self._frame_with_goal(frames.newest(stack), goals)]
        for number in reversed(range(frames.n_stack - 1)):
            old = frames.frame(stack, number)
            new = self._frame_with_goal(old, goals)
            if keep_blanks:
                is_zero = (old == 0) & (frames.frame(observation[self.achieved_key], number) == 0)
                new = th.where(is_zero.all(tuple(range(-len(self.shape), 0)), keepdim=True), old, new)
            changed.insert(0, new)
        return observation | {self.desired_key: frames.join(changed) if frames.n_stack > 1 else changed[0]}

    def _frame_with_goal(self, frame: th.Tensor, goals: th.Tensor) -> th.Tensor:
        return goals if self.state_dim is None else th.cat([frame[..., : self.state_dim], goals], dim=-1)


def stack_options(stacks: Mapping[str, tuple[int, int]]) -> dict[str, int]:
    """
    The arguments of :class:`GoalLayout` that follow from an env's wrappers.

    :param stacks: The depth and axis of each key that is a stack of frames
    """
    n_stack, axis = stacks.get("desired_goal", stacks.get(WHOLE, (1, 0)))
    return {"n_stack": n_stack, "stack_axis": axis} if n_stack > 1 else {}


def _has_method(env: VecEnv, name: str) -> bool:
    """Whether the single envs have a method. Some VecEnvs lack ``has_attr``, and some have no single envs to ask."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        return env.has_attr(name)
    with contextlib.suppress(AttributeError, NotImplementedError):
        return callable(env.get_attr(name, 0)[0])
    return False


class Referee:
    """
    An env's ``compute_reward`` and ``compute_terminated``, for batches.

    :param env: An env, a VecEnv, or the id of an env
    """

    def __init__(self, env: VecEnv | gym.Env | str) -> None:
        if isinstance(env, str | gym.Env):
            single = gym.make(env) if isinstance(env, str) else env
            env = DummyVecEnv([lambda: single])
        self._env = env
        self.pays, self.ends = _has_method(env, "compute_reward"), _has_method(env, "compute_terminated")
        self._row_by_row: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # an env may hold processes, so a saved buffer has no referee

    def __deepcopy__(self, memo: dict[int, Any]) -> "Referee":
        return self  # judging changes nothing, so a copied buffer may ask the same env

    def rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """A reward for each row."""
        return self._call("compute_reward", achieved, desired, infos).astype(np.float32)

    def endings(self, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        """Whether each row terminates."""
        return self._call("compute_terminated", achieved, desired, infos).astype(bool)

    def _call(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray:
        try:
            if name not in self._row_by_row:
                # Many envs answer a batch with one value, or fail on it: the robotics mazes take the norm of all rows.
                with contextlib.suppress(TypeError, ValueError, IndexError, AttributeError):
                    result = np.asarray(self._env.env_method(name, achieved, desired, infos, indices=0)[0])
                    if result.shape == (len(achieved),):
                        return result
                self._row_by_row[name] = self._env.get_attr(name, indices=0)[0]
            return np.array(list(map(self._row_by_row[name], achieved, desired, infos))).reshape(len(achieved))
        except KeyError as error:
            raise ValueError(
                f"The env's {name} reads info[{error}]. Pass replay_buffer_kwargs=dict(copy_info_dict=True)."
            ) from error
