"""What a network's outputs for one action mean: a value, or a distribution of returns."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_qext.nn.layers import Noise


class Returns(NamedTuple):
    """
    A distribution on finitely many points, along the last axis. Both tensors have the same shape.

    :param support: The returns that may occur
    :param probabilities: The probability of each
    """

    support: th.Tensor
    probabilities: th.Tensor

    @property
    def mean(self) -> th.Tensor:
        """The expected return."""
        return (self.support * self.probabilities).sum(-1)


class Head(nn.Module):
    """
    Turns a network's outputs for an action, ``(..., n_outputs)``, into a distribution, a value and a loss.

    A subclass sets ``n_outputs``, and supplies :meth:`distribution` and :meth:`loss`.
    """

    n_outputs = 1

    def embed(self, features: th.Tensor, noise: Noise | None) -> tuple[th.Tensor, th.Tensor | None]:
        """
        The input of the last hidden layer, and any quantile fractions that were drawn for it.

        :param features: What the layers before it give
        :param noise: The source of this pass's random numbers, or ``None`` if it is deterministic
        """
        return features, None

    def distribution(self, outputs: th.Tensor) -> Returns:
        """
        The distribution of returns.

        :param outputs: ``(..., n_outputs)``, the network's outputs
        """
        raise NotImplementedError

    def mean(self, outputs: th.Tensor) -> th.Tensor:
        """
        The Q-value.

        :param outputs: ``(..., n_outputs)``, the network's outputs
        """
        return self.distribution(outputs).mean

    def loss(
        self, outputs: th.Tensor, fractions: th.Tensor | None, target: Returns
    ) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """
        The loss of each row, and scalars to log.

        :param outputs: ``(batch, n_outputs)``, for the actions that were taken
        :param fractions: Those that :meth:`embed` drew
        :param target: ``(batch, points)``, the distribution to learn
        """
        raise NotImplementedError


class ScalarHead(Head):
    """One value, or its logit. Its loss is the agent's argument ``loss``."""

    def __init__(self, logit: bool) -> None:
        super().__init__()
        self.logit = logit

    def distribution(self, outputs: th.Tensor) -> Returns:
        return Returns(self.mean(outputs)[..., None], th.ones_like(outputs))

    def mean(self, outputs: th.Tensor) -> th.Tensor:
        return outputs.squeeze(-1).sigmoid() if self.logit else outputs.squeeze(-1)

    def outputs_for(self, values: th.Tensor) -> th.Tensor:
        """The inverse of :meth:`mean`."""
        return (values.logit() if self.logit else values)[..., None]

    def note_targets(self, targets: th.Tensor, average: Callable[[th.Tensor], th.Tensor] = th.mean) -> None:
        """Is called once an update, before :meth:`standardize`. ``average`` takes a mean over the batch."""

    def standardize(self, outputs: th.Tensor, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The predictions and the targets that the agent's ``loss`` compares."""
        return outputs.squeeze(-1), targets
