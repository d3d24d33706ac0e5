"""Hindsight replay (Andrychowicz et al. 2017, https://arxiv.org/abs/1707.01495) over the step store."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.core.arguments import FINITE, FLAG, FRACTION, NON_NEGATIVE
from sb3_qext.core.draws import Draws
from sb3_qext.core.observations import Arrays, Observations
from sb3_qext.replay.batch import Request
from sb3_qext.replay.buffer import StepBuffer, Windows
from sb3_qext.replay.goals import GoalLayout, GoalSlice, Referee, reported_success
from sb3_qext.replay.logged import Block
from sb3_qext.replay.store.steps import Fields

KINDS = ("original", "next", "future", "last", "random")
_SAVED = ("infos", "env_id", "needs_env", "referee")


def future_offsets(uniforms: th.Tensor, remaining: th.Tensor, gamma: th.Tensor) -> th.Tensor:
    """Draw ``k - 1`` with ``P(k)`` proportional to ``gamma ** (k - 1)`` on ``1..remaining``, by the inverse CDF."""
    # In float64 the clamped ends give the limits exactly: always 1, and uniform.
    log_gamma = gamma.double().clamp(1e-300, 1 - 1e-15).log()
    offsets = (uniforms * (remaining * log_gamma).expm1()).log1p() / log_gamma
    return th.minimum(offsets.long(), remaining - 1)


class GoalRelabelingBuffer(StepBuffer):
    """
    A buffer that replaces the desired goal as it samples. Each batch has fixed shares of five kinds of goal,
    in the order original, next, future, last, random.

    With no share given, 0.2 are original and 0.8 future. With any given, the others are 0. The rest is random.

    :param relabel_original: The share that keeps its goal
    :param relabel_next: The share whose goal is the one achieved by the step
    :param relabel_future: The share whose goal is achieved ``k`` steps later, with ``P(k) ~ gamma ** (k - 1)``
    :param relabel_last: The share whose goal is achieved by the episode's last stored step
    :param state_dim: For flat ``[state, goal]`` observations, the length of the state
    :param goal_slice: For flat observations, the ``(start, stop)`` of the achieved goal in the state
    :param n_stack: The number of frames that a wrapper stacks into an observation. Our agents supply it; SB3's do not.
    :param stack_axis: The axis along which those frames lie, which our agents supply too
    :param goal_tolerance: Where the env has no ``compute_reward``, coming this near reaches a new goal and terminates
    :param goal_rewards: Under ``goal_tolerance``, the rewards for missing a new goal and for reaching it
    :param copy_info_dict: Whether to store each ``info`` for ``compute_reward``
    :param env: The env that recomputes rewards and endings, or its id. Our agents supply it; SB3's do not.
    :param kwargs: The other arguments of :class:`StepBuffer`
    """

    _rewards_are_used = True

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        *,
        relabel_original: float | None = None,
        relabel_next: float | None = None,
        relabel_future: float | None = None,
        relabel_last: float | None = None,
        state_dim: int | None = None,
        goal_slice: GoalSlice = None,
        n_stack: int = 1,
        stack_axis: int = -1,
        goal_tolerance: float | None = None,
        goal_rewards: tuple[float, float] = (0.0, 1.0),
        copy_info_dict: bool = False,
        env: VecEnv | gym.Env | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(buffer_size, observation_space, action_space, device, n_envs, **kwargs)
        given = [relabel_original, relabel_next, relabel_future, relabel_last]
        if all(share is None for share in given):
            given = [0.2, 0, 0.8, 0]
        self.shares = {kind: FRACTION.check(f"relabel_{kind}", s or 0) for kind, s in zip(KINDS, given, strict=False)}
        if (total := sum(self.shares.values())) > 1 + 1e-9:
            raise ValueError(f"The relabel_* shares must add up to at most 1, but {self.shares} add up to {total:g}.")
        self.goals = GoalLayout(observation_space, state_dim, goal_slice, n_stack, stack_axis)
        self.goal_tolerance = None if goal_tolerance is None else NON_NEGATIVE.check("goal_tolerance", goal_tolerance)
        if not (isinstance(goal_rewards, list | tuple) and len(goal_rewards) == 2):
            raise ValueError(f"goal_rewards must be a pair (missed, reached), but got {goal_rewards!r}.")
        self.goal_rewards = tuple(FINITE.check("goal_rewards", reward) for reward in goal_rewards)
        self.copy_info_dict = FLAG.check("copy_info_dict", copy_info_dict)
        self._referee: Referee | None = None
        self._env_id: str | None = None
        # Without an env, only a tolerance that the user has chosen may define the rewards.
        self._needs_env = goal_tolerance is None
        if env is not None:
            self.set_env(env)

    def reset(self) -> None:
        super().reset()
        self._infos: dict[int, dict[str, Any]] = {}

    def set_env(self, env: VecEnv | gym.Env | str) -> None:
        """
        Name the env that recomputes rewards and endings. A saved buffer keeps an id, but never an env.

        :param env: An env, a ``VecEnv`` or an id
        """
        if self._referee is None or not (isinstance(env, str) and env == self._env_id):
            self._referee, self._env_id = Referee(env), env if isinstance(env, str) else None
        self._needs_env = self._referee.pays or self._referee.ends

    def expect_rewards(self, are_used: bool) -> None:
        """
        Say whether the learner uses rewards. If it does, refuse an env that cannot tell what a new goal pays.

        If it does not, :meth:`sample` works on such an env too, and counts only the goal itself as reached.
        """
        self._rewards_are_used = are_used
        # Before there is an env, it is assumed to pay if it did when the buffer was saved, or if there never was one.
        pays = self._needs_env if self._referee is None else self._referee.pays
        if are_used and not pays and self.goal_tolerance is None and self.shares["original"] < 1:
            raise ValueError(
                "The env has no compute_reward(achieved_goal, desired_goal, info), so the reward for a new goal is "
                "unknown. Add that method, or say when a goal is reached and what the env pays then: "
                "replay_buffer_kwargs=dict(goal_tolerance=..., goal_rewards=(missed, reached))."
            )

    def rows(self, batch_size: int) -> dict[str, slice]:
        """
        Which rows of a batch have each kind of goal.

        :param batch_size: The number of rows in the batch
        """
        edges = [
            0,
            *(int(share * batch_size + 0.5) for share in itertools.accumulate(self.shares.values())),
            batch_size,
        ]
        return {kind: slice(*span) for kind, span in zip(KINDS, itertools.pairwise(edges), strict=True)}

    @contextlib.contextmanager
    def adding_log(self, n_rows: int) -> Iterator[None]:
        with super().adding_log(n_rows):
            self._infos = {}
            yield

    def constants(self) -> tuple[Any, ...]:
        return super().constants(), *self.shares.values(), self.goal_tolerance, *self.goal_rewards, self._needs_env

    def needs_host(self, rewards: bool) -> bool:
        return super().needs_host(rewards) or (rewards and self._needs_env)

    def _fields(self) -> Fields:
        return super()._fields() | {"succeeded": ((), bool)}

    def _needs_gamma(self) -> bool:
        return super()._needs_gamma() or self.shares["future"] > 0

    def _arrays_hold_everything(self) -> bool:
        return False

    def _keep_newest(self, n_rows: int) -> np.ndarray:
        slots = super()._keep_newest(n_rows)
        self._infos = {new: self._infos[old] for new, old in enumerate(slots.tolist()) if old in self._infos}
        return slots

    def _take_over(self, before: dict[str, Any], old_slots: np.ndarray) -> np.ndarray:
        slots, infos = super()._take_over(before, old_slots), before["_infos"]
        if infos:
            pairs = zip(slots.tolist(), old_slots.tolist(), strict=True)
            self._infos |= {new: infos[old] for new, old in pairs if old in infos}
        return slots

    def _block_fields(self, block: Block) -> list[np.ndarray]:
        fields, succeeded = super()._block_fields(block), np.zeros_like(block.dones)
        for row, env in np.argwhere(block.dones & ~fields[2][..., 1]).tolist():
            observation, successor = ({k: v[row] for k, v in each.items()} for each in block[:2])
            succeeded[row, env] = self._succeeded(observation, successor, env, block.info(row, env))
        if self.copy_info_dict:
            for slot, place in enumerate(np.ndindex(block.dones.shape), self.pos * self.n_envs):
                self._infos[slot] = copy.deepcopy(block.info(*place))
        return [*fields, succeeded]

    def _add(
        self, observation: Arrays, successor: Arrays, fields: list[Any], ended: list[int], infos: list[dict[str, Any]]
    ) -> None:
        endings, succeeded = fields[2], np.zeros(self.n_envs, bool)
        for env in ended:
            if not endings[env, 1]:
                succeeded[env] = self._succeeded(observation, successor, env, infos[env])
        first_slot = self.pos * self.n_envs
        super()._add(observation, successor, [*fields, succeeded], ended, infos)
        if self.copy_info_dict:
            for slot, info in enumerate(infos, first_slot):
                self._infos[slot] = copy.deepcopy({k: v for k, v in info.items() if k != "terminal_observation"})

    def _succeeded(self, observation: Arrays, successor: Arrays, env: int, info: dict[str, Any]) -> bool:
        achieved, desired = (
            goals.reshape(self.n_envs, *self.goals.shape)[[env]]
            for goals in (self.goals.achieved(successor), self.goals.desired(observation))
        )
        referee, infos = self._current_referee(), np.array([info])
        if referee is not None and referee.ends:
            # Without stored infos, it will later be asked about the goals alone.
            return bool(referee.endings(achieved, desired, infos if self.copy_info_dict else np.array([{}]))[0])
        if (reported := reported_success(info)) is not None:
            return reported
        if referee is not None and referee.pays and self.goal_tolerance is None:
            return bool(referee.rewards(achieved, desired, infos)[0] >= referee.rewards(desired, desired, infos)[0])
        return bool(self._within_tolerance(th.tensor(achieved), th.tensor(desired))[0])

    def _windows(self, starts: th.Tensor, request: Request, draws: Draws) -> Windows:
        windows = super()._windows(starts, request, draws)
        rows = self.rows(request.batch_size)
        kept, relabeled = rows["original"], slice(rows["original"].stop, None)
        own_goals = self.goals.desired(self._read(self.goals.desired_key, starts[kept], successor=False))
        new_goals = self._achieved(self._goal_slots(starts, rows, request.gamma, draws)).to(own_goals.dtype)
        windows = windows._replace(goals=th.cat([own_goals, new_goals]))
        # A termination that is no success, such as a crash, holds whatever the goal.
        failed = windows.terminated & ~self.store.fields["succeeded"].tensor[windows.slots]
        if not request.rewards:
            return windows._replace(terminated=failed)

        # An original goal keeps the env's own reward and ending.
        rewards, terminated = windows.rewards, windows.terminated
        if kept.stop < request.batch_size:
            new_rewards, reached = self._judge(windows.slots[relabeled], new_goals)
            rewards = th.cat([rewards[kept], new_rewards])
            terminated = th.cat([terminated[kept], reached | failed[relabeled]])
        valid = windows.valid
        if request.n_steps > 1:
            valid = valid & (terminated.cumsum(1) - terminated.long() == 0)
            if kept.stop:
                # Stored rewards are those of the goal at the time, so a window stops where the env moves its goal.
                then = self.goals.desired(self._read(self.goals.desired_key, windows.slots[kept], successor=False))
                unmoved = (then != own_goals[:, None]).flatten(2).any(2).cumsum(1) == 0
                valid = th.cat([valid[kept] & unmoved, valid[relabeled]])
        return windows._replace(rewards=rewards, terminated=terminated, valid=valid)

    def _goal_slots(self, starts: th.Tensor, rows: dict[str, slice], gamma: th.Tensor, draws: Draws) -> th.Tensor:
        store = self.store
        slots = [starts[rows["next"]]]
        if len(future := starts[rows["future"]]):
            uniforms = draws.uniform(len(future), dtype=th.float64)
            slots.append(store.later(future, future_offsets(uniforms, store.remaining(future), gamma)))
        if len(last := starts[rows["last"]]):
            slots.append(store.later(last, store.remaining(last) - 1))
        if n_random := rows["random"].stop - rows["random"].start:
            slots.append(store.uniform_slots(draws.uniform(n_random, dtype=th.float64)))
        return th.cat(slots)

    def _judge(self, slots: th.Tensor, goals: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The reward of each step of each window for its new goal, and whether that goal ends the episode."""
        referee, achieved = self._required_referee(), self._achieved(slots.flatten())
        desired = goals[:, None].expand(*slots.shape, *goals.shape[1:]).flatten(0, 1)
        if referee is not None and referee.pays:
            reached = th.zeros(len(achieved), dtype=th.bool)
        else:
            reached = self._within_tolerance(achieved, desired)
        missed_reward, reached_reward = self.goal_rewards
        rewards = th.where(reached, float(reached_reward), float(missed_reward))
        if referee is not None:
            stored = [self._infos[slot] for slot in slots.flatten().tolist()] if self.copy_info_dict else None
            question = achieved.numpy(), desired.numpy(), np.array(stored) if stored else np.full(len(achieved), {})
            if referee.pays:
                rewards = th.from_numpy(referee.rewards(*question))
            if referee.ends:
                reached = th.from_numpy(referee.endings(*question))
        return rewards.view(slots.shape), reached.view(slots.shape)

    def _observe(self, slots: th.Tensor, successor: bool, windows: Windows) -> Observations:
        assert windows.goals is not None
        goals = windows.goals if slots.dim() == 1 else windows.goals[:, None].expand(*slots.shape, *self.goals.shape)
        return self.goals.with_goal(self.store.read(slots, successor), goals)

    def _within_tolerance(self, achieved: th.Tensor, desired: th.Tensor) -> th.Tensor:
        """With no tolerance given, only the goal itself counts."""
        distances = th.linalg.vector_norm((achieved.double() - desired.double()).flatten(1), dim=1)
        return distances <= (self.goal_tolerance or 0)

    def _achieved(self, slots: th.Tensor) -> th.Tensor:
        return self.goals.achieved(self._read(self.goals.achieved_key, slots, successor=True))

    def _read(self, key: str, slots: th.Tensor, successor: bool) -> Observations:
        return {key: self.store.observations[key].read(slots, successor)}

    def _current_referee(self) -> Referee | None:
        if self._referee is None and self._env_id is not None:
            self.set_env(self._env_id)
        return self._referee

    def _required_referee(self) -> Referee | None:
        referee = self._current_referee() if self._needs_env else None
        if self._needs_env and referee is None:
            raise ValueError(
                "GoalRelabelingBuffer has no env to recompute rewards with. Pass replay_buffer_kwargs=dict(env=...), "
                "call replay_buffer.set_env(env) after loading, or choose a goal_tolerance."
            )
        self.expect_rewards(self._rewards_are_used)
        return referee

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        attributes = state["attributes"]
        del attributes["goals"]
        attributes.pop("_rewards_are_used", None)  # the next learner says so itself
        return state | {"goals": self.goals.options} | {name: attributes.pop(f"_{name}") for name in _SAVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).update({f"_{name}": state[name] for name in _SAVED})
        self.goals = GoalLayout(self.observation_space, **state["goals"])
