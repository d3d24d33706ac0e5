"""Importing this makes the Zoo's ``double_dqn`` train in twenty calls of ``learn()``, each of which resets the env."""

from typing import Any, Self

import rl_zoo3

from sb3_qext import DoubleDQN

N_PIECES = 20


class InPieces(DoubleDQN):
    """As a program that evaluates or saves between its calls."""

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        for _ in range(N_PIECES):
            super().learn(total_timesteps // N_PIECES, *args, **kwargs)
        self.num_timesteps = total_timesteps  # each call has counted from 0, and the sweep checks the whole
        return self


rl_zoo3.ALGOS["double_dqn"] = InPieces
