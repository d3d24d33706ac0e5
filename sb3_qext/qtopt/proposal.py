"""A learned start for the search (amortised Q-learning; Van de Wiele et al. 2020, https://arxiv.org/abs/2001.08116)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_qext.core.actions import Actions, BoxActions
from sb3_qext.core.draws import Draws
from sb3_qext.core.observations import Arrays
from sb3_qext.learner.action_rule import ActionRule, jittered
from sb3_qext.learner.objective import LossTerm
from sb3_qext.nn.layers import MLP

_WIDTHS = [128, 128]
# The weight of the outputs' squares in the loss. Far out on the tanh, no gradient would bring an action back.
_SATURATION_COST = 1e-3
# TD3's noise on target actions (Fujimoto et al. 2018, https://arxiv.org/abs/1802.09477): its deviation and its limit
_SMOOTHING, _MOST_SMOOTHING = 0.2, 0.3


class Proposal(MLP):
    """From a state's features to a point of the search, before its tanh."""

    def __init__(self, n_features: int, n_dims: int) -> None:
        super().__init__([n_features, *_WIDTHS], nn.ReLU, n_dims, layer_norm=True)
        with th.no_grad():
            self[-1].get_parameter("weight").mul_(0.1)

    def candidates(self, features: th.Tensor, others: th.Tensor) -> th.Tensor:
        """The proposed point, and then points that lie ever further on the way to ``(batch, samples, dims)`` others."""
        shares = th.linspace(0, 1, others.shape[1], device=others.device).square()[:, None].to(others.dtype)
        proposed = self(features.to(others.dtype)).tanh()[:, None]
        return proposed + shares * (others - proposed)


def smoothed(points: th.Tensor, draws: Draws) -> th.Tensor:
    """A proposal finds every narrow peak of the critic's errors, so a target takes the value of a point near it."""
    noise = (_SMOOTHING * draws.normal(*points.shape)).clamp(-_MOST_SMOOTHING, _MOST_SMOOTHING)
    return (points + noise).clamp(-1, 1)


class JitteredActions(ActionRule):
    """
    Explores with Gaussian noise of variance ``ε / 2`` on every amount, as scaled to [-1, 1].

    With many amounts, a wholly random action is nearly always a bad one, and teaches nothing about the slope of Q.
    """

    #: The rewards in a target with ``n_steps=None``. No action is the best one, but each is near it.
    window = 3

    def explore(
        self,
        best: Callable[[Arrays], np.ndarray],
        observations: Arrays,
        actions: Actions,
        epsilon: float,
        rng: np.random.Generator,
        episode_starts: np.ndarray | None = None,
    ) -> np.ndarray:
        if not isinstance(actions, BoxActions):
            raise ValueError("JitteredActions adds noise to amounts, and this agent's actions are choices.")
        return jittered(best(observations), epsilon, rng)


class Ascent(LossTerm):
    """Moves the proposal up the critic's slope. No gradient reaches the critic or the feature extractor."""

    def forward(self, step: Any) -> th.Tensor:
        critic, state = step.policy.q_net, step.state
        state = state._replace(hidden=state.hidden.detach(), features=state.features.detach())
        with th.no_grad():
            region = critic.region(state)
        outputs = critic.proposal(state.features)
        points = outputs.tanh()
        probes = points.detach().requires_grad_()
        (slopes,) = th.autograd.grad(critic.rank(state, region, probes[:, None]).sum(), probes)
        return _SATURATION_COST * outputs.square().mean(1) - (slopes * points).sum(1)
