"""How CLearning explores."""

from collections.abc import Callable

import numpy as np

from sb3_qext.core.actions import Actions
from sb3_qext.core.observations import Arrays
from sb3_qext.learner.action_rule import HeldActions, jittered


class RoamingActions(HeldActions):
    """
    Holds random actions for a share ε of the steps, and adds Gaussian noise of variance ``ε / 2`` to all others.

    The first reaches places far from the actor's path. The second shows the critic its slope along that path.
    """

    def explore(
        self,
        best: Callable[[Arrays], np.ndarray],
        observations: Arrays,
        actions: Actions,
        epsilon: float,
        rng: np.random.Generator,
        episode_starts: np.ndarray | None = None,
    ) -> np.ndarray:
        def near_best(given: Arrays) -> np.ndarray:
            return jittered(best(given), epsilon, rng)

        return super().explore(near_best, observations, actions, epsilon, rng, episode_starts)
