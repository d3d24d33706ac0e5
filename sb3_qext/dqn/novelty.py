"""Exploration that seeks out untried actions, in tasks whose observations recur exactly."""

import math
import zlib
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from sb3_qext.core.actions import Actions
from sb3_qext.core.observations import Arrays
from sb3_qext.learner.action_rule import HeldActions, legal_actions

_DISCOUNT, _RATE = 0.9, 0.7
# Below this, nothing new is within about 25 steps.
_EXHAUSTED = 0.05
# A task with more pairs of state and action than this cannot be searched through.
_MAX_ENTRIES = 20_000
# After this many steps, the table is given up unless this share of them were in a state seen before.
_TRIAL_STEPS, _MIN_RECURRENCE = 2_000, 0.2


class Novelty:
    """
    For each state and action, how near an untried action is: 1 if it is untried itself, and falling with the distance.

    These are the E-values of Fox et al. 2018 (https://arxiv.org/abs/1804.04012): Q-learning with no reward, from 1.
    """

    def __init__(self) -> None:
        self.is_useful = True
        #: The steps that may still be spent on seeking, and the envs whose episode is spent on it
        self.credit, self.seeking = 0.0, set[int]()
        self._table: dict[int, list[float]] = {}
        self._last: list[tuple[list[float], int]] = []
        self._n_steps = 0

    def look_up(self, observations: Arrays, episode_starts: list[bool], actions: Actions) -> list[list[float]]:
        """The row of each env's state. The actions that led there learn from it."""
        rows, legal, n_actions = [], legal_actions(observations, actions), actions.n
        for env in range(len(episode_starts)):
            state = 0
            for array in observations.values():
                state = zlib.crc32(array[env].tobytes(), state)
            if (row := self._table.get(state)) is None:
                row = self._table[state] = [1.0] * n_actions if legal is None else legal[env].astype(float).tolist()
            rows.append(row)
        for (last_row, action), row, starts in zip(self._last, rows, episode_starts, strict=False):
            last_row[action] += _RATE * ((0 if starts else _DISCOUNT * max(row)) - last_row[action])

        self._n_steps += len(rows)
        seldom_recur = self._n_steps >= _TRIAL_STEPS and len(self._table) > (1 - _MIN_RECURRENCE) * self._n_steps
        if seldom_recur or len(self._table) * n_actions > _MAX_ENTRIES:
            self.is_useful, self._table = False, {}
        return rows

    def has_room(self, n_allowed: float) -> bool:
        """
        Whether one more env may spend an episode on seeking.

        :param n_allowed: How many may do so at a time. Episodes that end together would otherwise take all the envs.
        """
        states_recur = len(self._table) < (1 - _MIN_RECURRENCE) * self._n_steps
        return states_recur and self.credit > 0 and len(self.seeking) < n_allowed

    def note_actions(self, rows: list[list[float]], actions: list[int]) -> None:
        """Remember what was done in these states, until the next look-up shows where it led."""
        self._last = list(zip(rows, actions, strict=True))


class NovelActions(HeldActions):
    """
    Like :class:`HeldActions`, but where observations recur exactly, as on a grid, some episodes seek untried actions.

    Those episodes fill at most a share √ε of the steps and of the envs, and end once nothing new is near. The table
    that guides them changes no reward, so Q keeps its meaning. It is not saved.
    """

    def __init__(self) -> None:
        super().__init__()
        self._novelty = Novelty()

    def explore(
        self,
        best: Callable[[Arrays], np.ndarray],
        observations: Arrays,
        actions: Actions,
        epsilon: float,
        rng: np.random.Generator,
        episode_starts: np.ndarray | None = None,
    ) -> np.ndarray:
        chosen, novelty = super().explore(best, observations, actions, epsilon, rng, episode_starts), self._novelty
        if episode_starts is None or not (novelty.is_useful and isinstance(actions.space, spaces.Discrete)):
            return chosen
        starts = episode_starts.tolist()
        rows = novelty.look_up(observations, starts, actions)
        n_allowed = math.sqrt(epsilon) * len(rows)
        for env, row in enumerate(rows):
            highest = max(row)
            if highest < _EXHAUSTED or starts[env]:
                novelty.seeking.discard(env)
            if highest >= _EXHAUSTED and starts[env] and novelty.has_room(n_allowed):
                novelty.seeking.add(env)
            if env in novelty.seeking:
                nearest = [action for action, value in enumerate(row) if value == highest]
                chosen[env] = nearest[int(rng.random() * len(nearest))]
        novelty.credit += n_allowed - len(novelty.seeking)
        novelty.note_actions(rows, chosen.tolist())
        return chosen
