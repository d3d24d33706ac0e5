"""What a network's outputs for one action mean: a value, or a distribution of returns."""

import math
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_qext.common.layers import Noise
from sb3_qext.common.losses import categorical_loss, project, quantile_loss

# The fewest fractions by which an implicit head estimates a mean without randomness
_MIN_FIXED_FRACTIONS = 32
_N_COSINES = 64


class Returns(NamedTuple):
    """A distribution on finitely many points, along the last axis. Both tensors have the same shape."""

    support: th.Tensor
    probabilities: th.Tensor

    @property
    def mean(self) -> th.Tensor:
        """The expected return."""
        return (self.support * self.probabilities).sum(-1)


class Head(nn.Module):
    """Interprets outputs of shape ``(..., n_outputs)``."""

    n_outputs = 1

    def embed(self, features: th.Tensor, noise: Noise | None) -> tuple[th.Tensor, th.Tensor | None]:
        """The input of the last hidden layer, and any quantile fractions that were drawn for it."""
        return features, None

    def distribution(self, outputs: th.Tensor) -> Returns:
        """The distribution of returns."""
        raise NotImplementedError

    def mean(self, outputs: th.Tensor) -> th.Tensor:
        """The Q-value."""
        return self.distribution(outputs).mean

    def loss(
        self, outputs: th.Tensor, fractions: th.Tensor | None, target: Returns
    ) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """The loss of each row, and scalars to log."""
        raise NotImplementedError


class ScalarHead(Head):
    """One value, or its logit. Its loss is the learner's choice."""

    def __init__(self, logit: bool) -> None:
        super().__init__()
        self.logit = logit

    def distribution(self, outputs: th.Tensor) -> Returns:
        return Returns(self.mean(outputs)[..., None], th.ones_like(outputs))

    def mean(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.squeeze(-1).sigmoid() if self.logit else outputs.squeeze(-1)


class CategoricalHead(Head):
    """
    Probabilities of evenly spaced atoms (Bellemare et al. 2017, https://arxiv.org/abs/1707.06887).

    :param bounds: The first and last atom. With none, ``value_range`` moves them as the targets require.
    """

    atoms: th.Tensor
    reach: th.Tensor

    def __init__(self, n_atoms: int, bounds: tuple[float, float] | None) -> None:
        super().__init__()
        self.n_outputs, self.automatic = n_atoms, bounds is None
        low, high = bounds or (-1, 1)
        self.register_buffer("atoms", th.linspace(low, high, n_atoms))
        #: The lowest and highest return that targets have needed
        self.register_buffer("reach", th.tensor([math.inf, -math.inf]))

    def distribution(self, outputs: th.Tensor) -> Returns:
        return Returns(self.atoms.expand_as(outputs), outputs.softmax(-1))

    def loss(
        self, outputs: th.Tensor, fractions: th.Tensor | None, target: Returns
    ) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        support, probabilities = target
        if self.automatic:
            self._note_reach(target)
        clipped = (probabilities * ((support < self.atoms[0]) | (support > self.atoms[-1]))).sum(-1)
        return categorical_loss(outputs, project(support, probabilities, self.atoms)), {"clipped_share": clipped.mean()}

    def _note_reach(self, target: Returns) -> None:
        # Two deviations, not the whole support: a softmax leaves some mass on every atom, which would widen for ever.
        mean = target.mean
        spread = 2 * ((target.support - mean[:, None]).square() * target.probabilities).sum(-1).sqrt()
        low = th.maximum(mean - spread, target.support[:, 0]).nan_to_num(0, 0, 0).min()
        high = th.minimum(mean + spread, target.support[:, -1]).nan_to_num(0, 0, 0).max()
        self.reach.copy_(th.stack([th.minimum(self.reach[0], low), th.maximum(self.reach[1], high)]))


class QuantileHead(Head):
    """Quantiles at evenly spaced fractions (QR-DQN; Dabney et al. 2018, https://arxiv.org/abs/1710.10044)."""

    def __init__(self, n_quantiles: int, kappa: float) -> None:
        super().__init__()
        self.n_outputs, self.kappa = n_quantiles, kappa

    def distribution(self, outputs: th.Tensor) -> Returns:
        return Returns(outputs, th.full_like(outputs, 1 / outputs.shape[-1]))

    def mean(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.mean(-1)

    def loss(
        self, outputs: th.Tensor, fractions: th.Tensor | None, target: Returns
    ) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        fractions = _midpoints(self.n_outputs, outputs.device) if fractions is None else fractions
        return quantile_loss(outputs, fractions, target.support, self.kappa), {}


class ImplicitHead(QuantileHead):
    """Quantiles at fractions that each pass draws (IQN; Dabney et al. 2018, https://arxiv.org/abs/1806.06923)."""

    def __init__(self, n_samples: int, kappa: float, n_features: int) -> None:
        super().__init__(1, kappa)
        self.n_samples = n_samples
        self.embedding = nn.Linear(_N_COSINES, n_features)

    def embed(self, features: th.Tensor, noise: Noise | None) -> tuple[th.Tensor, th.Tensor | None]:
        if noise is None:
            fractions = _midpoints(max(self.n_samples, _MIN_FIXED_FRACTIONS), features.device)[None]
        else:
            fractions = noise.draws.uniform(features.shape[0], self.n_samples)
        cosines = (math.pi * th.arange(_N_COSINES, device=features.device) * fractions[..., None]).cos()
        return features[:, None] * self.embedding(cosines).relu(), fractions  # (batch, fractions, features)


def _midpoints(count: int, device: th.device) -> th.Tensor:
    return (th.arange(count, device=device) + 0.5) / count
