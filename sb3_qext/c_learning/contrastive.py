"""
A critic that embeds states and goals apart, so that one update learns from all the pairs in its batch.

Contrastive RL (Eysenbach et al. 2022, https://arxiv.org/abs/2206.07568) has the embeddings, and TD InfoNCE (Zheng et
al. 2023, https://arxiv.org/abs/2310.20141) bootstraps on them. The loss here stays C-Learning's.
"""

import functools
import math
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_qext.c_learning.networks import Reader
from sb3_qext.core.observations import Observations, image_keys, subspaces
from sb3_qext.nn.encoders import default_image_encoder
from sb3_qext.nn.layers import MLP

_GOAL_WIDTHS = [64, 64]
_N_DIMS = 32
# An untrained forecast stays near the goal that has been achieved.
_SHIFT_SCALE = 0.3
# Under the root of a distance, which has no gradient at 0
_SOFTENING = 1e-3


class Embedding(NamedTuple):
    """
    A place in the space in which futures meet goals.

    :param point: ``(batch, dims)``
    :param height: ``(batch,)``, added to every logit that it has a part in
    """

    point: th.Tensor
    height: th.Tensor

    def rows(self, index: slice) -> "Embedding":
        """Those of some rows."""
        return Embedding(self.point[index], self.height[index])

    @staticmethod
    def join(parts: list["Embedding"]) -> "Embedding":
        """The rows of all the parts."""
        return Embedding(*map(th.cat, zip(*parts, strict=True)))


def paired_logits(futures: Embedding, goals: Embedding) -> th.Tensor:
    """``(batch,)``, of each future with the goal in its row."""
    return futures.height + goals.height - ((futures.point - goals.point).square().sum(1) + _SOFTENING).sqrt()


def all_logits(futures: Embedding, goals: Embedding) -> th.Tensor:
    """``(futures, goals)``: :func:`paired_logits` of every pair, for the price of one matrix product."""
    squares = futures.point.square().sum(1)[:, None] + goals.point.square().sum(1) - 2 * futures.point @ goals.point.T
    return futures.height[:, None] + goals.height - (squares.clamp(min=0) + _SOFTENING).sqrt()


class GoalEncoder(nn.Module):
    """From scaled goals to ``(batch, n_features)``. An image passes convolutions, and any other goal is flattened."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        goals = policy.goals
        space = subspaces(policy.observation_space)[goals.desired_key]
        is_8_bit = goals.desired_key in image_keys(policy.observation_space)
        self._unit = 255 if is_8_bit and policy.normalize_images else 1
        self.images, self.n_features = None, math.prod(goals.shape)
        if is_image_space(space, normalized_image=not policy.normalize_images):
            frame = spaces.Box(0, 255, goals.shape, space.dtype)
            self.images, self.n_features = default_image_encoder(frame)(frame, _GOAL_WIDTHS[0]), _GOAL_WIDTHS[0]

    def forward(self, goals: th.Tensor) -> th.Tensor:
        goals = goals.float() / self._unit
        return goals.flatten(1) if self.images is None else self.images(goals)


class ContrastiveCritic(Reader):
    """The logit falls with the distance from a goal's embedding to a forecast of where the actor takes the state."""

    def __init__(self, policy: Any, net_arch: list[int]) -> None:
        super().__init__(policy)
        layers = functools.partial(
            MLP, activation_fn=policy.activation_fn, n_outputs=_N_DIMS + 1, layer_norm=policy.layer_norm
        )
        self.goal_encoder = GoalEncoder(policy)
        self.goal_layers = layers([self.goal_encoder.n_features, *_GOAL_WIDTHS])
        # It cancels in every distance, so Adam would move it by rounding errors alone.
        self.goal_layers[-1].bias.requires_grad_(False)
        self.layers = layers([self.n_features + policy.actions.n, *net_arch])

    def forward(self, observations: Observations, actions: th.Tensor) -> th.Tensor:
        """``(1, batch)``, the logit of the goal that the actor follows."""
        achieved, desired = self.embed(self.goals.achieved(observations), self.goals.desired(observations))
        return paired_logits(self.forecast(observations, actions, achieved), desired)[None]

    def embed(self, *goals: th.Tensor) -> list[Embedding]:
        """Each of these batches of scaled goals, in one pass."""
        outputs = self.goal_layers(self.goal_encoder(th.cat(goals)))
        return [Embedding(each[:, 1:], each[:, 0]) for each in outputs.split([len(each) for each in goals])]

    def forecast(self, observations: Observations, actions: th.Tensor, achieved: Embedding) -> Embedding:
        """
        The future of each state, after its action and then the actor's on the way to its desired goal.

        It is a shift from the goal that has been achieved. So an object that stays put takes nothing to learn, and
        the whole of the error is about what moves it.
        """
        outputs = self.layers(th.cat([self.features(observations), actions], dim=1))
        return Embedding(achieved.point + _SHIFT_SCALE * outputs[:, 1:], outputs[:, 0])
