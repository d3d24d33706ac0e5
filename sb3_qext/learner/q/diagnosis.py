"""Compares what a Q-learner predicts with what its env has paid, for the log and for two warnings."""

import math
import warnings
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_qext.core.observations import ACTION_MASK, Arrays, Observations, keyed, to_tensors
from sb3_qext.learner.q.policy import QPolicy
from sb3_qext.vec_env.masks import FINAL_MASK

_KEPT_EPISODES = 16
# Q is too high once it lies this share of the largest possible size of a return above the best possible one.
_TOLERANCE = 1.0
_STEPS_BEFORE_WARNING = 20_000


class LearningWarning(UserWarning):
    """The run shows signs that it will not learn. Each is given once for a model."""


class Episode(NamedTuple):
    """
    :param observation: Its first, as a batch of one. So are ``action`` and ``last_observation``.
    :param earned: The discounted sum of its rewards
    :param discount: That of the value of its last observation: 0 unless a time limit has ended it
    """

    observation: Arrays
    action: np.ndarray
    earned: float
    discount: float
    last_observation: Arrays


class Diagnosis:
    """Follows the episodes of the first env, in the units that the network sees. None of this is saved."""

    def __init__(self) -> None:
        self._episodes: deque[Episode] = deque(maxlen=_KEPT_EPISODES)
        self._start: tuple[Arrays, np.ndarray] | None = None
        self._earned, self._discount = 0.0, 1.0
        self._warned: set[str] = set()

    def follow(self, observation: Any, actions: np.ndarray, reward: float, info: dict | None, gamma: float) -> None:
        """Take note of one step. Only one that ends an episode comes with its ``info``."""
        if self._start is None:
            self._start = {key: array[:1].copy() for key, array in keyed(observation).items()}, actions[:1].copy()
            self._earned, self._discount = 0.0, 1.0
        self._earned += self._discount * reward
        self._discount *= gamma
        if info is not None:
            last, is_cut = self._start[0], info.get("TimeLimit.truncated") and "terminal_observation" in info
            if is_cut:
                final = keyed(info["terminal_observation"])
                last = {key: np.asarray(final[key], first.dtype).reshape(first.shape) for key, first in last.items()}
                if FINAL_MASK in info:
                    last[ACTION_MASK] = np.asarray(info[FINAL_MASK], bool).reshape(1, -1)
            self._episodes.append(Episode(*self._start, self._earned, self._discount if is_cut else 0.0, last))
            self._start = None

    def drop_running_episode(self) -> None:
        """The env may be reset before its next step."""
        self._start = None

    @th.no_grad()
    def record_return_gap(self, policy: QPolicy, logger: Logger) -> None:
        """Log how the episodes since the last call compare with their first Q-values."""
        episodes, network = list(self._episodes), policy.q_net
        if not episodes:
            return
        self._episodes.clear()
        first_states = network.encode(_joined([each.observation for each in episodes], policy.device))
        taken = th.from_numpy(np.concatenate([each.action for each in episodes])).to(policy.device)
        predicted = network.head.mean(network.score(first_states, taken)).mean().item()
        realized = sum(each.earned for each in episodes)
        if cut := [each for each in episodes if each.discount]:  # the last state's value stands in for the rest
            values = policy.state_values(_joined([each.last_observation for each in cut], policy.device))
            realized += float(values.cpu().numpy() @ [each.discount for each in cut])
        logger.record("rollout/predicted_return", predicted)
        logger.record("rollout/return_gap", predicted - realized / len(episodes))

    def check_findings(self, n_steps: float, reward: float | None) -> None:
        """Warn if so many steps have all paid this reward, and none has ended an episode."""
        if n_steps >= _STEPS_BEFORE_WARNING:
            self._warn_once(
                "findings",
                f"All {n_steps:,.0f} steps so far have paid the reward {reward:g}, and no episode has terminated, so "
                "there is nothing to learn from yet. Check that the env pays its rewards. If they are hard to reach by "
                "chance, start some episodes near them, or reward progress towards them.",
            )

    def check_values(self, value: float, lowest: float, highest: float, gamma: float) -> None:
        """Warn if ``value`` is far above every return that rewards in this range can add up to."""
        horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
        best, size = max(highest, 0) * horizon, max(highest, -lowest) * horizon
        if size and value > best + _TOLERANCE * size:
            self._warn_once(
                "values",
                f"The Q-values have reached {value:.3g}, but with gamma={gamma:g} and rewards of at most {highest:.3g} "
                f"no return exceeds {best:.3g}. They are diverging. Try a lower learning_rate, a longer "
                "target_update_interval, or target_mode='double'.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, LearningWarning, stacklevel=2)


def _joined(batches: list[Arrays], device: th.device) -> Observations:
    return to_tensors({key: np.concatenate([each[key] for each in batches]) for key in batches[0]}, device)
