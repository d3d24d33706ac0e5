"""A scalar head that learns at the same pace whatever the unit of reward."""

from collections.abc import Callable

import torch as th
from torch import nn

from sb3_qext.nn.heads import ScalarHead
from sb3_qext.nn.reward_scale import UNKNOWN_UNIT, RewardScale

# The moments of the targets follow about this many recent batches.
_MEMORY = 200
# Targets that are nearly all alike must not make the unit vanish.
_MIN_DEVIATION = 0.01
# A reward that has not recurred counts for at most this many reward scales.
_REWARD_LIMIT = 100
_SURELY_KNOWN = 1_000 * UNKNOWN_UNIT


class ScaledHead(ScalarHead):
    """
    ``Q = shift + unit * output``, where the two follow the mean and the deviation of the targets.

    This is PopArt (van Hasselt et al. 2016, https://arxiv.org/abs/1602.07714), except that the output layer is
    rewritten only now and then, by :meth:`refit`. The loss always uses the newest moments.
    """

    shift: th.Tensor
    unit: th.Tensor
    target_mean: th.Tensor
    target_variance: th.Tensor
    n_batches: th.Tensor
    holds_values: th.Tensor

    def __init__(self) -> None:
        super().__init__(logit=False)
        self.register_buffer("unit", th.ones(()))
        #: Whether the outputs have been trained in this unit. Until then a new unit leaves the weights as they are.
        self.register_buffer("holds_values", th.tensor(False))
        for name in ("shift", "target_mean", "target_variance", "n_batches"):
            self.register_buffer(name, th.zeros(()))
        self.reward_scale = RewardScale()

    def mean(self, outputs: th.Tensor) -> th.Tensor:
        return th.addcmul(self.shift, self.unit, outputs.squeeze(-1))

    def outputs_for(self, values: th.Tensor) -> th.Tensor:
        return ((values - self.shift) / self.unit)[..., None]

    def limit(self, rewards: th.Tensor) -> th.Tensor:
        """The rewards, with a freak one cut down, since its error would drown all others while it is stored."""
        scale = self.reward_scale.value
        limit = th.where(scale > 0, _REWARD_LIMIT * scale, th.inf)
        return rewards.clamp(-limit, limit)

    def note_targets(self, targets: th.Tensor, average: Callable[[th.Tensor], th.Tensor] = th.mean) -> None:
        """Add a batch to the moments, unless training has diverged."""
        rate = 1 / (self.n_batches + 1).clamp(max=_MEMORY)
        errors = targets - self.target_mean
        drift = rate * average(errors)
        variance = self.target_variance.lerp(average(errors.square()), rate) - drift.square()
        is_finite = variance < th.inf
        self.target_variance.copy_(th.where(is_finite, variance, self.target_variance))
        self.target_mean.add_(th.where(is_finite, drift, 0))
        self.n_batches.add_(is_finite)

    def standardize(self, outputs: th.Tensor, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        mean, deviation = self.target_mean, self.deviation
        predictions = th.addcmul(self.shift - mean, self.unit, outputs.squeeze(-1))
        return predictions / deviation, (targets - mean) / deviation

    @property
    def deviation(self) -> th.Tensor:
        """That of the recent targets."""
        least = (_MIN_DEVIATION * th.maximum(self.target_mean.abs(), self.reward_scale.value)).clamp(min=UNKNOWN_UNIT)
        return th.maximum(self.target_variance.relu().sqrt(), least)

    def refit(self, shift: float, unit: float, *estimates: nn.ModuleList) -> None:
        """
        Take a new shift and unit, and rewrite the layers so that Q stays the same.

        :param estimates: For each estimate of Q, the layers in which it is linear. The bias of the last is added to
            every output.
        """
        if unit < _SURELY_KNOWN:  # every reward so far has been 0
            if not self.holds_values:
                self.unit.fill_(UNKNOWN_UNIT)
            return
        for output_layers in estimates if self.holds_values else ():
            for parameter in output_layers.parameters():
                parameter.mul_(self.unit.item() / unit)
            output_layers[-1].get_parameter("bias").add_((self.shift.item() - shift) / unit)
        self.shift.fill_(shift)
        self.unit.fill_(unit)
        self.holds_values.fill_(True)
