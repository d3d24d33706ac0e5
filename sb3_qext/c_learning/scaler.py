"""Standardises inputs, with one scale for achieved and desired goals."""

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_qext.core.observations import Arrays, Observations
from sb3_qext.nn.scalers import InputScaler, box_shapes
from sb3_qext.replay.goals import GoalLayout


class GoalScaler(InputScaler):
    """It learns from raw batches. A ``VecNormalize`` scales the two kinds of goal differently, so that is undone."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(box_shapes(space), clip=10, min_deviation=1e-3)
        for moments in self.by_key().values():  # the shift and the scale that a VecNormalize has applied
            moments.register_buffer("outer", th.stack([moments.mean, moments.variance]))

    def _limit(self, standard: th.Tensor) -> th.Tensor:
        return standard.clamp(-self.clip, self.clip)

    def unnormalize(self, observations: Observations) -> Observations:
        """Undo ``VecNormalize``."""
        outer = {key: moments.get_buffer("outer") for key, moments in self.by_key().items()}
        return observations | {key: observations[key] * scale + shift for key, (shift, scale) in outer.items()}

    def set_outer(self, shifts_and_scales: Arrays) -> None:
        """Take note of what ``VecNormalize`` does to each key."""
        for key, moments in self.by_key().items():
            identity = np.array([np.zeros(moments.mean.shape), np.ones(moments.mean.shape)])
            moments.get_buffer("outer").copy_(th.from_numpy(shifts_and_scales.get(key, identity)))

    def tie_goals(self, goals: GoalLayout) -> None:
        """Give desired goals the moments of the achieved ones."""
        by_key = self.by_key()
        if goals.achieved_key in by_key and goals.desired_key in by_key:
            for name in ("mean", "variance"):
                moment = {key: moments.get_buffer(name) for key, moments in by_key.items()}
                tied = goals.with_goal(moment, goals.achieved(moment), keep_blanks=False)
                moment[goals.desired_key].copy_(tied[goals.desired_key])
