"""The pass that a Q-learner's loss terms share, and the main one of them: the temporal-difference loss."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch as th

from sb3_qext.core.observations import Observations
from sb3_qext.learner.objective import Losses, LossTerm, Settings, TrainingPass
from sb3_qext.learner.q.policy import QPolicy
from sb3_qext.learner.q.target_rules import TargetRule
from sb3_qext.nn.heads import Returns, ScalarHead
from sb3_qext.nn.layers import Noise
from sb3_qext.nn.losses import ScalarLoss, td_target
from sb3_qext.nn.scaled_head import ScaledHead


@dataclass(frozen=True)
class QSettings(Settings):
    """
    :param bootstraps: Whether ``gamma`` is above 0. Its value is a tensor, so that annealing it builds nothing anew.
    :param target_mode: The class that it names
    :param loss: The function that it names
    """

    prioritized_replay: bool
    priority_alpha: float
    bootstraps: bool
    target_mode: type[TargetRule]
    loss: ScalarLoss

    def code(self) -> list[Any]:
        return [self.target_mode, self.loss]


@dataclass
class QPass(TrainingPass):
    """One update of a Q-learner. Each result is computed once, however many terms ask for it."""

    policy: QPolicy
    settings: QSettings

    def __post_init__(self) -> None:
        if isinstance(head := self.policy.q_net.head, ScaledHead):
            self.batch = self.batch._replace(rewards=head.limit(self.batch.rewards))

    @property
    def observations(self) -> Observations:
        """The states whose values are trained, one for each value that a term returns."""
        return self.batch.observations

    @property
    def actions(self) -> th.Tensor:
        """The encoded actions that were taken in them."""
        return self.batch.actions

    def average(self, values: th.Tensor) -> th.Tensor:
        """
        The mean over the batch's steps, for statistics. Rows that only pad a sequence do not count.

        :param values: ``(batch,)``
        """
        weights = self.batch.weights
        return (weights * values).sum() / weights.sum() if self.policy.is_recurrent else values.mean()

    @cached_property
    def state(self) -> Any:
        """The online network's encoding of :attr:`observations`, with its ``features`` and with gradients."""
        policy, network = self.policy, self.policy.q_net
        with policy.learning(network):
            return network.encode(policy.augment(self.observations, self.draws), Noise(self.draws))

    @cached_property
    def outputs(self) -> th.Tensor:
        """``(batch, outputs)``, the online network's raw outputs for :attr:`actions`."""
        return self.policy.q_net.score(self.state, self.actions)

    @cached_property
    def q(self) -> th.Tensor:
        """``(batch,)``, the Q-values that they stand for, with gradients."""
        return self.policy.q_net.head.mean(self.outputs)

    @cached_property
    def target(self) -> Returns:
        """The distribution that the outputs should give. Its ``mean`` is the target of :attr:`q`."""
        rule = self.settings.target_mode()
        with th.no_grad():
            rewards = rule.rewards(self)[:, None]
            if not self.settings.bootstraps:
                return Returns(rewards, th.ones_like(rewards))
            following = rule.next_returns(self, self.batch.next_observations)
            return following._replace(support=td_target(rewards, self.batch.discounts[:, None], following.support))


class TemporalDifference(LossTerm):
    """The head's loss against the target. A scalar head's priority is the TD error, and another's is its loss."""

    def forward(self, step: QPass) -> Losses:
        head, outputs, average = step.policy.q_net.head, step.outputs, step.average
        q, target = step.q.detach(), step.target.mean
        errors = reachable(step, target) - q
        metrics = {"q_mean": average(q), "target_mean": average(target), "td_error": average(errors.abs())}
        histograms = {"q": q, "target": target, "td_error": errors}
        if isinstance(head, ScalarHead):
            head.note_targets(target.detach(), average)
            return Losses(scalar_losses(step, outputs, target), metrics, as_priorities(step, errors), histograms)
        losses, head_metrics = head.loss(outputs, step.state.fractions, step.target)
        return Losses(losses, metrics | head_metrics, losses, histograms)


def scalar_losses(step: QPass, outputs: th.Tensor, target: th.Tensor) -> th.Tensor:
    """The agent's ``loss`` between a scalar head's outputs and ``target``."""
    losses = step.settings.loss(*step.policy.q_net.head.standardize(outputs, target))  # type: ignore[operator]
    if getattr(losses, "shape", None) != target.shape:
        raise ValueError(
            f"loss must return one value a sample, of shape {tuple(target.shape)}, but gave "
            f"{tuple(getattr(losses, 'shape', ()))}. Leave out any reduction."
        )
    return losses


def as_priorities(step: QPass, errors: th.Tensor) -> th.Tensor:
    """Errors in the unit of the loss, so that old priorities stay comparable with new ones."""
    head = step.policy.q_net.head
    return errors / head.deviation if isinstance(head, ScaledHead) else errors


def reachable(step: QPass, target: th.Tensor) -> th.Tensor:
    """``target``, within the values that the network can give."""
    return target.clamp(0, 1) if step.policy.logit_output else target
