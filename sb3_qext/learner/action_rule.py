"""How a policy chooses among actions: the value that ranks them, and the way of exploring."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_qext.core.actions import Actions
from sb3_qext.core.observations import ACTION_MASK, Arrays
from sb3_qext.nn.heads import Head, ScalarHead

_LONGEST_HOLD = 100


class ActionRule(nn.Module):
    """Ranks actions by their mean return, and explores ε-greedily. Give a subclass as ``action_rule``."""

    def rank(self, head: Head, outputs: th.Tensor) -> th.Tensor:
        """
        The value by which actions are chosen: when acting, in targets, in ``predict`` and in the export.

        :param head: Interprets the outputs, for instance through ``head.distribution(outputs)``
        :param outputs: ``(batch, actions, outputs)``
        :return: ``(batch, actions)``
        """
        # A logit ranks as its sigmoid does, which would round to a tie near 1.
        return outputs.squeeze(-1) if isinstance(head, ScalarHead) else head.mean(outputs)

    def explore(
        self,
        best: Callable[[Arrays], np.ndarray],
        observations: Arrays,
        actions: Actions,
        epsilon: float,
        rng: np.random.Generator,
        episode_starts: np.ndarray | None = None,
    ) -> np.ndarray:
        """
        An encoded action for each row, when learning or predicting without ``deterministic``.

        Each row tosses its own coin, and so does each of several separate choices.

        :param best: From observations to the actions that the network ranks highest, under any noise that it has
        :param observations: With their action masks, if there are any
        :param actions: Samples random actions
        :param epsilon: The model's ``exploration_rate``
        :param rng: The source of all random numbers
        :param episode_starts: When learning, whether each row's episode has just begun. In ``predict`` it is ``None``.
        """
        if epsilon == 0:
            return best(observations)
        count = len(next(iter(observations.values())))
        if (n_coins := count * len(actions.offsets)) == 1:  # a number is several times as fast as an array
            if rng.random() >= epsilon:
                return best(observations)
            return actions.random(rng, 1, legal_actions(observations, actions))
        exploits = rng.random(n_coins) >= epsilon
        if (n_exploits := np.count_nonzero(exploits)) == n_coins:
            return best(observations)
        chosen = actions.random(rng, count, legal_actions(observations, actions))
        if n_exploits:
            _copy_where(exploits, best(observations), chosen, actions)
        return chosen


class HeldActions(ActionRule):
    """
    Repeats each random action for ``n`` steps, with ``P(n)`` in proportion to ``1 / n**2``, up to ``100 * ε``.

    That finds rewards which take many steps in one direction (εz-greedy; Dabney et al. 2021,
    https://arxiv.org/abs/2006.01782). Unlike in the paper, holds start so seldom that they fill a share ε of the steps,
    and they shorten as ε falls, since a good policy gains more from single trials.
    A hold ends with its episode, and when its action becomes illegal.
    """

    def __init__(self) -> None:
        super().__init__()
        lengths = np.arange(1, _LONGEST_HOLD + 1)
        #: For each longest hold, the sum of the lengths' weights up to it, and the mean length
        self._totals: list[float] = np.cumsum(lengths**-2.0).tolist()
        self._mean_lengths: list[float] = (np.cumsum(1 / lengths) / self._totals).tolist()
        self._holds = _Holds()

    def explore(
        self,
        best: Callable[[Arrays], np.ndarray],
        observations: Arrays,
        actions: Actions,
        epsilon: float,
        rng: np.random.Generator,
        episode_starts: np.ndarray | None = None,
    ) -> np.ndarray:
        if episode_starts is None:
            return super().explore(best, observations, actions, epsilon, rng)
        legal, holds, offsets = legal_actions(observations, actions), self._holds, actions.offsets
        if holds.steps_left.shape != (shape := (len(episode_starts), len(offsets))):
            holds.steps_left, holds.actions, holds.are_over = np.zeros(shape, int), None, True
        steps_left = holds.steps_left
        if holds.actions is not None and not holds.are_over:
            steps_left[np.asarray(episode_starts, bool)] = 0
            if legal is not None:
                steps_left *= np.take_along_axis(legal, holds.actions.reshape(shape) + offsets, 1)

        # A free step starts a hold with this chance, so that held steps are to greedy ones as ε is to 1 - ε.
        longest = max(round(_LONGEST_HOLD * epsilon), 1)
        chance = epsilon / (epsilon + self._mean_lengths[longest - 1] * (1 - epsilon))
        if np.count_nonzero(starts := rng.random(shape) < chance):
            for choice, are_starting in enumerate((starts & (steps_left == 0)).T):
                if len(envs := are_starting.nonzero()[0]):
                    drawn = actions.random(rng, len(envs), None if legal is None else legal[envs])
                    weights = rng.random(len(envs)) * self._totals[longest - 1]
                    holds.start(envs, choice, drawn, 1 + np.searchsorted(self._totals, weights, "right"))

        if holds.actions is None or holds.are_over or not (n_held := np.count_nonzero(steps_left)):
            holds.are_over = True
            return best(observations)
        chosen = holds.actions.copy() if n_held == steps_left.size and len(offsets) == 1 else best(observations)
        are_held = steps_left > 0
        _copy_where(are_held.ravel(), holds.actions, chosen, actions)
        steps_left -= are_held
        return chosen


class _Holds:
    """They live outside the module, whose attributes must stay the same for compiled code to be kept."""

    def __init__(self) -> None:
        #: ``(envs, choices)``, the number of further steps for which each action is held
        self.steps_left = np.zeros((0, 0), int)
        #: A batch of actions, from the first hold on
        self.actions: np.ndarray | None = None
        #: Whether ``steps_left`` is known to be all 0, as it mostly is, which saves looking at it
        self.are_over = True

    def start(self, envs: np.ndarray, choice: int, drawn: np.ndarray, lengths: np.ndarray) -> None:
        """Hold one choice of each of these envs as it was drawn."""
        n_envs, n_choices = self.steps_left.shape
        if self.actions is None:
            self.actions = np.zeros((n_envs, *drawn.shape[1:]), drawn.dtype)
        part = ... if n_choices == 1 else choice
        self.actions[envs, part], self.steps_left[envs, choice] = drawn[:, part], lengths
        self.are_over = False


def jittered(points: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """Actions in [-1, 1], with Gaussian noise of variance ``ε / 2``."""
    return (points + math.sqrt(epsilon / 2) * rng.standard_normal(points.shape, np.float32)).clip(-1, 1)


def legal_actions(observations: Mapping[str, Any], actions: Actions) -> Any:
    """``(batch, actions.n)``, or ``None`` without action masks."""
    return actions.legal(observations[ACTION_MASK]) if ACTION_MASK in observations else None


def _copy_where(flags: np.ndarray, source: np.ndarray, target: np.ndarray, actions: Actions) -> None:
    """Between two batches of actions, with a flag for each thing that is explored by itself."""
    if len(actions.offsets) == 1:
        np.copyto(target.T, source.T, "unsafe", flags)
    else:
        np.copyto(target, source, "unsafe", flags.reshape(target.shape))
