"""PCL's loss: corrected Monte-Carlo targets at every position of a sequence."""

from dataclasses import dataclass
from functools import cached_property

import torch as th

from sb3_qext.core.observations import Observations
from sb3_qext.learner.objective import Losses, LossTerm
from sb3_qext.learner.q.td import QPass, QSettings, as_priorities, reachable, scalar_losses
from sb3_qext.nn.heads import Returns
from sb3_qext.nn.losses import path_targets, td_target
from sb3_qext.replay.batch import Batch


@dataclass(frozen=True)
class PathSettings(QSettings):
    """Adds the one argument of PCL that is no changing number."""

    detach_advantages: bool


class SequencePass(QPass):
    """A pass over sequences. Each position is a row, so a loss term returns ``batch * n`` values."""

    settings: PathSettings

    @property
    def observations(self) -> Observations:
        return _positions(self.batch.observations)

    @property
    def actions(self) -> th.Tensor:
        return self.batch.actions.flatten(0, 1)

    @cached_property
    def is_last(self) -> th.Tensor:
        """``(batch, n)``, true at each sequence's last step."""
        valid = self.batch.valid
        return th.arange(valid.shape[1], device=valid.device) == valid.sum(1, keepdim=True) - 1

    @cached_property
    def next_values(self) -> th.Tensor:
        """``(batch, n)``, V after each step, or 0 where the episode terminated."""
        batch, values = self.batch, th.zeros_like(self.batch.rewards)
        if self.settings.bootstraps:
            with th.no_grad():
                following = self.settings.target_mode().next_returns(self, _positions(batch.next_observations))
                values = following.mean.view_as(values)
        return th.where(self.is_last & batch.terminated[:, None], 0, values)

    @cached_property
    def target(self) -> Returns:
        """The corrected Monte-Carlo return. Unless the advantages are detached, it has a gradient."""
        batch, q = self.batch, self.q.view_as(self.batch.rewards)
        # Rolling puts a wrong V at position 0, whose advantage no target uses.
        advantages = (q.detach() if self.settings.detach_advantages else q) - self.next_values.roll(1, dims=1)
        final_values = th.where(self.is_last, self.next_values, 0).sum(1)
        corrections = self.numbers["correction_coef"] * advantages
        targets = path_targets(batch.rewards, corrections, final_values, batch.valid, batch.powers).reshape(-1, 1)
        return Returns(targets, th.ones_like(targets))

    def average(self, values: th.Tensor) -> th.Tensor:
        valid = self.batch.valid
        return th.where(valid, values.view(valid.shape), 0).sum() / valid.sum()

    def by_sample(self, values: th.Tensor) -> th.Tensor:
        # A sequence's weights add up to 1 on average. Dividing by the batch's own sum would favour late steps again.
        valid = self.batch.valid
        return th.where(valid, position_weights(self.batch) * values.view(valid.shape), 0).sum(1)


class PathConsistency(LossTerm):
    """The agent's ``loss`` at every position. A sequence's priority is its mean absolute error."""

    def forward(self, step: SequencePass) -> Losses:
        batch, valid = step.batch, step.batch.valid
        q, target, next_values = step.q.view(valid.shape), step.target.mean.view(valid.shape), step.next_values
        path_errors = (reachable(step, target) - q).abs()
        td_errors = td_target(batch.rewards, batch.powers[1], next_values) - q
        step.policy.q_net.head.note_targets(target.detach(), step.average)  # type: ignore[operator]
        logged = {
            "q_mean": q,
            "target_mean": target,
            "v_mean": next_values,
            "td_error": td_errors.abs(),
            "path_error": path_errors,
        }
        return Losses(
            per_sample=scalar_losses(step, step.outputs, target.flatten()),
            metrics={name: step.average(values) for name, values in logged.items()},
            errors=as_priorities(step, (path_errors * valid).sum(1) / valid.sum(1)),
            histograms={"q": q[:, 0], "target": target[:, 0], "td_error": td_errors[:, 0]},
        )


def position_weights(batch: Batch) -> th.Tensor:
    """One over the number of windows that hold each step, since uniform starts reach an episode's first steps least."""
    assert batch.preceding is not None
    length = batch.valid.shape[1]
    n_windows = (batch.preceding[:, None] + th.arange(1, length + 1, device=batch.valid.device)).clamp(max=length)
    return batch.valid / n_windows


def _positions(observations: Observations) -> Observations:
    return {key: value.flatten(0, 1) for key, value in observations.items()}
