"""Fitted Q evaluation (Le et al. 2019, https://arxiv.org/abs/1903.08738): a network learns a fixed policy's values."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_qext.compile import FlushedDenormals
from sb3_qext.core.generators import Generators
from sb3_qext.core.observations import Arrays, Preprocessor, to_tensors
from sb3_qext.learner.options import policy_for
from sb3_qext.nn.encoders import DictEncoder, default_image_encoder
from sb3_qext.nn.layers import MLP
from sb3_qext.nn.losses import td_target
from sb3_qext.nn.scalers import InputScaler, scaled_shapes
from sb3_qext.offline.pairs import Pairs

_WIDTH = 128
_BATCH_SIZE, _IMAGE_BATCH_SIZE = 256, 32
_LEARNING_RATE = 2e-3
# The states from which scales and directions are found
_SAMPLE_SIZE = 2_048
# A k-d tree is slow in more dimensions than this.
_MAX_COORDINATES = 10
# The variance of all coordinates together, beside which a different action weighs heavily
_TOTAL_VARIANCE = 4.0


class _Network(nn.Module):
    def __init__(self, space: spaces.Space, n_actions: int) -> None:
        super().__init__()
        self.encoder: nn.Module
        if isinstance(space, spaces.Dict):
            self.encoder = DictEncoder(space, _WIDTH)
        elif policy_for(space) == "CnnPolicy":
            self.encoder = default_image_encoder(space)(space, _WIDTH)
        else:
            self.encoder = FlattenExtractor(space)
        shapes = scaled_shapes(space, self.encoder, normalize_images=True)
        self.scaler, self.preprocess = InputScaler(shapes), Preprocessor(space, True, shapes)
        sizes = [self.encoder.features_dim + n_actions, _WIDTH, _WIDTH]
        self.layers = MLP(sizes, nn.ReLU, n_outputs=1, linear=nn.Linear, layer_norm=True)

    def encode(self, states: Arrays) -> th.Tensor:
        return self.encoder(self.preprocess(self.scaler(to_tensors(states, self.scaler.n_batches.device))))

    def forward(self, features: th.Tensor, actions: np.ndarray) -> th.Tensor:
        return self.layers(th.cat([features, th.from_numpy(actions).to(features.device)], 1)).squeeze(1)


class FittedQ:
    """
    The values of the policy behind ``pairs``, as far as a small network learns them.

    :param n_updates: The number of its gradient steps
    """

    def __init__(self, pairs: Pairs, gamma: float, n_updates: int, generators: Generators) -> None:
        self._pairs, self._random, self._device = pairs, generators.exploration, generators.device
        with generators.as_global():
            self._network = _Network(pairs.dataset.observation_space, pairs.taken.shape[1]).to(self._device)
        self._sample = pairs.states(self._random.permutation(pairs.n_steps)[:_SAMPLE_SIZE])
        self._network.scaler.update(to_tensors(self._sample, self._device))
        self._shift, self._unit = _value_scale(pairs, gamma)
        with FlushedDenormals(), th.enable_grad():
            self._train(gamma, n_updates)

    def read_out(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """
        :return: The value of each step's logged action, that of the policy's action in each state, and for each state
            a few coordinates in which similar states lie close together
        """
        pairs, network, directions, parts = self._pairs, self._network, self._directions(), []
        with th.no_grad():
            for chunk in pairs.chunks():
                features, steps = network.encode(pairs.states(chunk)), chunk[chunk < pairs.n_steps]
                values = network(features[: len(steps)], pairs.taken[steps]), network(features, pairs.chosen[chunk])
                parts.append((*values, features @ directions))
        taken, chosen, coordinates = (th.cat(each).cpu().double().numpy() for each in zip(*parts, strict=True))
        return self._shift + self._unit * taken, self._shift + self._unit * chosen, coordinates

    def _train(self, gamma: float, n_updates: int) -> None:
        """Layer normalisation keeps this stable without a target network, which would slow the values' spread."""
        pairs, network = self._pairs, self._network
        discounts = gamma * ~pairs.terminated
        rewards = (pairs.dataset.steps.rewards + (discounts - 1) * self._shift) / self._unit
        outcomes = th.tensor(np.stack([rewards, discounts], 1), dtype=th.float32, device=self._device)
        is_convolutional = any(isinstance(each, nn.Conv2d) for each in network.modules())
        size = _IMAGE_BATCH_SIZE if is_convolutional else _BATCH_SIZE
        optimizer = th.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
        for update in range(n_updates):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(2 * (1 - update / n_updates), 1)
            steps = self._random.integers(pairs.n_steps, size=size)
            successors = pairs.successors[steps]
            features, next_features = network.encode(pairs.states(np.append(steps, successors))).split(size)
            with th.no_grad():
                next_values = network(next_features, pairs.chosen[successors])
                drawn = outcomes[th.from_numpy(steps)]
                targets = td_target(drawn[:, 0], drawn[:, 1], next_values)
            optimizer.zero_grad()
            (network(features, pairs.taken[steps]) - targets).square().mean().backward()
            optimizer.step()

    def _directions(self) -> th.Tensor:
        """``(features, coordinates)``. Each direction counts by how much the values change along it."""
        with th.no_grad():
            features = self._network.encode(self._sample)
        actions = self._pairs.taken[self._random.integers(self._pairs.n_steps, size=len(features))]
        with th.enable_grad():
            (slopes,) = th.autograd.grad(self._network(features.requires_grad_(), actions).sum(), features)
        features = features.detach()
        slopes = slopes * (features != features[0]).any(0)  # what never changes tells no states apart
        _, steepness, directions = th.linalg.svd(nn.functional.normalize(slopes).cpu(), full_matrices=False)
        directions = (directions.T * steepness)[:, :_MAX_COORDINATES].to(self._device)
        return (
            directions * (_TOTAL_VARIANCE / (features @ directions).var(0, correction=0).sum().clamp(min=1e-12)).sqrt()
        )


def _value_scale(pairs: Pairs, gamma: float) -> tuple[float, float]:
    """The mean and the spread of the log's own discounted returns, so that the unit of reward does not matter."""
    rewards = pairs.dataset.steps.rewards.astype(np.float64)
    are_last = pairs.successors >= pairs.n_steps
    beyond = rewards.mean() / max(1 - gamma, 1 / pairs.n_steps) if gamma < 1 else 0.0
    returns, following = np.empty(pairs.n_steps), 0.0
    for step in range(pairs.n_steps - 1, -1, -1):
        if are_last[step]:
            following = 0.0 if pairs.terminated[step] else beyond
        returns[step] = following = rewards[step] + gamma * following
    return returns.mean(), max(returns.std(), 0.1 * abs(returns.mean()), 1e-30)
