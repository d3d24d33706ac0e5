"""The actor, and the twin classifiers of the paper."""

import functools
from typing import Any

import torch as th
from torch import nn

from sb3_qext.core.arguments import check_layers
from sb3_qext.core.draws import Draws
from sb3_qext.core.observations import Observations
from sb3_qext.nn.layers import MLP, Dense
from sb3_qext.replay.goals import GoalLayout

_MAX_LOG_STD = 2.0


class Reader(nn.Module):
    """
    The base of the actor and the critics, each of which has a feature extractor of its own.

    :param policy: Holds the options. It is not kept.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.preprocess, self.features_extractor = policy.preprocess, policy.make_features_extractor()
        self.goals: GoalLayout = policy.goals
        self._adds_offsets = (
            policy.goal_offsets and self.goals.desired_key in policy.scaler.keys and len(self.goals.shape) == 1
        )
        self.n_features = self.features_extractor.features_dim + self._adds_offsets * self.goals.shape[0]

    def features(self, observations: Observations) -> th.Tensor:
        """``(batch, n_features)``, from scaled observations."""
        features = self.features_extractor(self.preprocess(observations))
        if not self._adds_offsets:
            return features
        return th.cat([features, self.goals.desired(observations) - self.goals.achieved(observations)], dim=1)


class Actor(Reader):
    """A Gaussian squashed by tanh."""

    def __init__(self, policy: Any, net_arch: list[int]) -> None:
        super().__init__(policy)
        self.min_log_std = policy.min_log_std
        self.layers = MLP(
            [self.n_features, *net_arch], policy.activation_fn, 2 * policy.actions.n, layer_norm=policy.layer_norm
        )

    def forward(self, observations: Observations, draws: Draws | None) -> th.Tensor:
        """Actions in [-1, 1]: a sample, or without ``draws`` the squashed mean."""
        return self.unsquashed(observations, draws).tanh()

    def unsquashed(self, observations: Observations, draws: Draws | None) -> th.Tensor:
        """The same, before the tanh."""
        mean, spread = self.layers(self.features(observations)).chunk(2, dim=1)
        if draws is None:
            return mean
        log_std = self.min_log_std + (_MAX_LOG_STD - self.min_log_std) * spread.sigmoid()
        return mean + log_std.exp() * draws.normal(*mean.shape)


class _Classifier(nn.Module):
    def __init__(self, policy: Any, state: list[int], action: list[int], joint: list[int]) -> None:
        super().__init__()
        layers = functools.partial(MLP, activation_fn=policy.activation_fn, layer_norm=policy.layer_norm)
        self.state_layers, self.action_layers = layers(state), layers(action)
        self.joint_layers = layers([state[-1] + action[-1], *joint], n_outputs=1)

    def forward(self, features: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return self.joint_layers(th.cat([self.state_layers(features), self.action_layers(actions)], dim=1))[:, 0]


class TwinCritics(Reader):
    """Two logits of "the goal is a future state of this state and action, not a random one", on shared features."""

    def __init__(self, policy: Any, joint_arch: list[int]) -> None:
        super().__init__(policy)
        state_arch, action_arch = (
            check_layers(name, policy.options[name] or []) for name in ("state_arch", "action_arch")
        )
        sizes = [self.n_features, *state_arch], [policy.actions.n, *action_arch], joint_arch
        self.twins = nn.ModuleList(_Classifier(policy, *sizes) for _ in range(2))
        for twin in self.twins:
            *hidden, output = (layer for layer in twin.modules() if isinstance(layer, Dense))
            for layer, initializer in [
                *((layer, policy.hidden_init) for layer in hidden),
                (output, policy.output_init),
            ]:
                if initializer is not None:
                    initializer(layer.weight.data)
                    nn.init.zeros_(layer.bias)

    def forward(self, observations: Observations, actions: th.Tensor) -> th.Tensor:
        """``(2, batch)``."""
        features = self.features(observations)
        return th.stack([twin(features, actions) for twin in self.twins])
