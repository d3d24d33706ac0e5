"""The losses of C-Learning's classifier and of its actor."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch as th
from torch.nn.functional import pad, softplus

from sb3_qext.c_learning.contrastive import ContrastiveCritic, Embedding, all_logits, paired_logits
from sb3_qext.c_learning.policies import MlpPolicy
from sb3_qext.compile import computed_once
from sb3_qext.core.observations import Observations
from sb3_qext.learner.objective import Losses, LossTerm, Settings, TrainingPass
from sb3_qext.replay.goal_buffer import GoalRelabelingBuffer

# The weight of the squares of the actor's outputs. Far out on the tanh, no gradient would bring an action back.
_SATURATION_COST = 1e-3


def classifier_loss(
    logits: th.Tensor, random_logits: th.Tensor, rows: dict[str, slice], ratios: th.Tensor, gamma: th.Tensor
) -> tuple[th.Tensor, th.Tensor]:
    """
    The two parts of C-Learning's loss. Each is to be averaged.

    :param logits: ``(..., next and future rows)``, of goals that came to pass
    :param random_logits: Of random goals, in any shape
    :param rows: The rows of the batch with each kind of goal
    :param ratios: For each random goal, the density ratio at the next state
    """
    n_next, n_future = (_count(rows[kind]) for kind in ("next", "future"))
    # The cross-entropy to the label 1 is softplus(-x), and that to 0 is softplus(x).
    came = softplus(-logits)
    came = th.cat([(1 - gamma) * came[..., :n_next], came[..., n_next:]], dim=-1)
    is_random = softplus(random_logits)
    return came, is_random + n_next / (n_next + n_future) * gamma * ratios * (is_random - random_logits)


def _count(span: slice) -> int:
    return span.stop - span.start


def _as_rows(losses: th.Tensor, span: slice, batch_size: int) -> th.Tensor:
    """The losses of some rows as those of the whole batch, with the same mean."""
    return pad(losses * (batch_size / _count(span)), (span.start, batch_size - span.stop))


@dataclass(frozen=True)
class GoalSettings(Settings):
    """:param replay_buffer: It says which rows have each kind of goal"""

    max_ratio: float
    replay_buffer: GoalRelabelingBuffer


class GoalPass(TrainingPass):
    """One update of C-Learning."""

    policy: MlpPolicy
    settings: GoalSettings

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        scaler = self.policy.scaler
        with th.no_grad():
            scaler.update(self.batch.observations)
            scaler.tie_goals(self.policy.goals)
        #: The states and their goals, scaled
        self.observations: Observations = scaler(self.batch.observations)

    @cached_property
    def rows(self) -> dict[str, slice]:
        """Those with each kind of goal, and as ``"came"`` those with next and future goals."""
        rows = self.settings.replay_buffer.rows(len(self.batch.actions))
        return rows | {"came": slice(rows["next"].start, rows["future"].stop)}

    def clipped(self, next_logits: th.Tensor, crashed: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The ratios to bootstrap from, and the share that ``max_ratio`` cuts. A crash has no future."""
        ratios, most = th.where(crashed, 0, next_logits.exp()), self.settings.max_ratio
        return ratios.clamp(max=most), (ratios > most).float().mean()

    @property
    def commanded(self) -> Observations:
        """The states, with the goals on which the actor practises."""
        return self.observations


class Classification(LossTerm):
    """The twin critics tell future states from random ones, with one goal in each row."""

    def forward(self, step: GoalPass) -> Losses:
        policy, batch, rows = step.policy, step.batch, step.rows
        random, batch_size = rows["random"], len(batch.actions)
        next_logits = th.full_like(batch.weights[random], -math.inf)
        if _count(rows["next"]):
            with th.no_grad():
                following = policy.scaler({key: value[random] for key, value in batch.next_observations.items()})
                next_logits = policy.critic_target(following, policy.actor(following, step.draws)).amin(0)
        ratios, clipped_share = step.clipped(next_logits, batch.terminated[random])

        with policy.learning(policy.critic):
            logits = policy.critic(step.observations, batch.actions)  # (2, batch)
        came, chance = classifier_loss(logits[:, rows["came"]], logits[:, random], rows, ratios, batch.powers[1])
        losses = _as_rows(came.sum(0), rows["came"], batch_size) + _as_rows(chance.sum(0), random, batch_size)
        return Losses(
            losses, {"logit_mean": logits.mean(), "clipped_share": clipped_share}, histograms={"logit": logits[0]}
        )


class ContrastivePass(GoalPass):
    """One update with the contrastive critic, in which each row borrows the goals of the others."""

    @cached_property
    def row_numbers(self) -> th.Tensor:
        """0, 1 and so on, through the batch."""
        return th.arange(len(self.batch.actions), device=self.batch.actions.device)

    @cached_property
    def columns(self) -> th.Tensor:
        """The rows whose goals serve as random ones. A next goal is one, to every row but its own."""
        return th.cat([self.row_numbers[self.rows[kind]] for kind in ("next", "random")])

    @cached_property
    def lenders(self) -> th.Tensor:
        """For each row, another at random. Its goal says nothing of this row's kind, or of what came to pass."""
        n_rows = len(self.row_numbers)
        return (self.row_numbers + 1 + (self.draws.uniform(n_rows) * (n_rows - 1)).long()) % n_rows

    def with_borrowed_goals(self, observations: Observations, kept: tuple[str, ...] = ()) -> Observations:
        """Give each row its lender's goal, unless its kind is ``kept``, and scale these raw observations."""
        goals, numbers, lenders = self.policy.goals, self.row_numbers, self.lenders
        for span in (self.rows[kind] for kind in kept):
            lenders = th.where((span.start <= numbers) & (numbers < span.stop), numbers, lenders)
        raw_goals = goals.desired(self.batch.observations)[lenders]
        return {
            key: computed_once(value)
            for key, value in self.policy.scaler(goals.with_goal(observations, raw_goals)).items()
        }

    @property
    def commanded(self) -> Observations:
        return self.with_borrowed_goals(self.batch.observations, kept=("original", "future"))


class Contrast(LossTerm):
    """The same loss as :class:`Classification`, with every row against every random goal."""

    def forward(self, step: ContrastivePass) -> Losses:
        policy, batch, rows, columns = step.policy, step.batch, step.rows, step.columns
        achieved, goals = policy.goals.achieved, policy.goals.desired(step.observations)
        critic, target = cast(tuple[ContrastiveCritic, ContrastiveCritic], (policy.critic, policy.critic_target))
        now, following = map(step.with_borrowed_goals, (batch.observations, batch.next_observations))
        next_logits = batch.weights.new_full((), -math.inf)
        if _count(rows["next"]):
            with th.no_grad():
                places, random_goals = target.embed(achieved(following), goals[columns])
                futures = target.forecast(following, policy.actor(following, step.draws), places)
                next_logits = all_logits(futures, random_goals)
        ratios, clipped_share = step.clipped(next_logits, batch.terminated[:, None])

        with policy.learning(critic):
            places, embedded = critic.embed(achieved(now), goals)
            futures = critic.forecast(now, batch.actions, places)
        logits = paired_logits(futures, embedded)
        random_goals = Embedding.join([embedded.rows(rows[kind]) for kind in ("next", "random")])
        came, chance = classifier_loss(
            logits[rows["came"]], all_logits(futures, random_goals), rows, ratios, batch.powers[1]
        )
        # To a row, neither its own goal nor the one that its actor follows is a random one.
        is_other = (step.row_numbers[:, None] != columns) & (step.lenders[:, None] != columns)
        losses = _as_rows(came, rows["came"], len(logits)) + (chance * is_other).sum(1) / is_other.sum(1).clamp(min=1)
        return Losses(
            losses, {"logit_mean": logits.mean(), "clipped_share": clipped_share}, histograms={"logit": logits}
        )


class GoalSeeking(LossTerm):
    """The actor raises the logit of the goal that it follows. Of twins, the smaller counts."""

    def forward(self, step: GoalPass) -> th.Tensor:
        policy, observations = step.policy, step.commanded
        with policy.learning(policy.actor):
            outputs = policy.actor.unsquashed(observations, step.draws)
        # This loss must not train the critics, so that one optimiser can step both.
        frozen = {name: parameter.detach() for name, parameter in policy.critic.named_parameters()}
        logits = th.func.functional_call(policy.critic, frozen, (observations, outputs.tanh())).amin(0)
        return _SATURATION_COST * outputs.square().sum(1) - logits
