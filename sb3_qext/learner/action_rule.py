"""How a policy chooses among actions: the value that ranks them, and the way of exploring."""

import bisect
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
            np.copyto(_by_coin(chosen, actions).T, _by_coin(best(observations), actions).T, "unsafe", exploits)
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
        #: By env, or by env and choice, the action and the number of further steps for which it is held
        self._holds: dict[int, tuple[np.ndarray, int]] = {}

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
        for slot, (action, steps_left) in list(holds.items()):
            env, choice = divmod(slot, len(offsets))
            if (
                not steps_left
                or episode_starts[env]
                or (legal is not None and not legal[env, offsets[choice] + action])
            ):
                del holds[slot]

        # A free step starts a hold with this chance, so that held steps are to greedy ones as ε is to 1 - ε.
        longest = max(round(_LONGEST_HOLD * epsilon), 1)
        chance = epsilon / (epsilon + self._mean_lengths[longest - 1] * (1 - epsilon))
        n_slots = len(episode_starts) * len(offsets)
        for slot, coin in enumerate(rng.random(n_slots).tolist()):
            if coin < chance and slot not in holds:
                env, choice = divmod(slot, len(offsets))
                action = _by_coin(actions.random(rng, 1, None if legal is None else legal[[env]]), actions)[choice]
                holds[slot] = action, 1 + bisect.bisect(self._totals, rng.random() * self._totals[longest - 1])

        everyone_holds = len(holds) == n_slots and len(offsets) == 1
        chosen = np.array([holds[slot][0] for slot in sorted(holds)]) if everyone_holds else best(observations)
        for slot, (action, steps_left) in holds.items():
            _by_coin(chosen, actions)[slot], holds[slot] = action, (action, steps_left - 1)
        return chosen


def legal_actions(observations: Mapping[str, Any], actions: Actions) -> Any:
    """``(batch, actions.n)``, or ``None`` without action masks."""
    return actions.legal(observations[ACTION_MASK]) if ACTION_MASK in observations else None


def _by_coin(chosen: np.ndarray, actions: Actions) -> np.ndarray:
    """A view of a batch of actions, with a row for each thing that is explored by itself."""
    return chosen if len(actions.offsets) == 1 else chosen.reshape(-1)
