"""Several choices at once: as one choice among all their combinations, or each with outputs of its own."""

import itertools
import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_qext.core.actions import DiscreteActions
from sb3_qext.core.arguments import check_size
from sb3_qext.core.choice_spaces import ChoiceSpace

#: The most combinations that get a joint head by default
MAX_JOINT = 64


def discrete_actions(space: spaces.Space) -> DiscreteActions:
    """The default encoding of a space."""
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    sizes = ChoiceSpace(space).sizes
    return JointChoices(space) if math.prod(sizes) <= max(MAX_JOINT, *sizes) else SeparateChoices(space)


class JointChoices(DiscreteActions):
    """
    Every combination is an action of its own, so choices that must agree are ranked exactly. The last varies fastest.

    :param space: The env's space
    """

    def __init__(self, space: spaces.Space) -> None:
        self._choices = choices = ChoiceSpace(space)
        check_size(n_combinations := math.prod(choices.sizes), "The number of combinations of JointChoices")
        super().__init__(spaces.Discrete(n_combinations))
        self._strides = [math.prod(choices.sizes[number + 1 :]) for number in range(len(choices.sizes))]

    def legal(self, masks: Any) -> Any:
        legal = masks[:, :1] | True
        for first, size in zip(self._choices.offsets, self._choices.sizes, strict=True):
            legal = (legal[:, :, None] & masks[:, None, first : first + size]).reshape(-1, legal.shape[1] * size)
        return legal

    def to_env(self, actions: Any) -> Any:
        indices = [actions // stride % size for stride, size in zip(self._strides, self._choices.sizes, strict=True)]
        stack: Any = th.stack if isinstance(actions, th.Tensor) else np.stack
        return self._choices.to_env(stack(indices, 1))

    def from_env(self, actions: Any) -> np.ndarray:
        return self._choices.from_env(actions) @ np.array(self._strides)


class SeparateChoices(DiscreteActions):
    """
    Each choice has outputs of its own, and those of an action are their mean, so the cost is the sum of the sizes.

    That is DecQN (Seyde et al. 2023, https://arxiv.org/abs/2210.12566). It cannot rank choices that must agree.

    :param space: The env's space
    """

    def __init__(self, space: spaces.Space) -> None:
        self._choices = choices = ChoiceSpace(space)
        self.space, self.n, self.offsets = spaces.MultiDiscrete(choices.sizes), choices.mask_size, choices.offsets
        # Neighbours of one size are handled in one operation: their number, and the size
        self._groups = [(len(list(group)), size) for size, group in itertools.groupby(choices.sizes)]

    def arrange(self, outputs: th.Tensor) -> th.Tensor:
        """
        The outputs of the action that takes each option, with every other choice at its average.

        A choice's own outputs would not do for ranking: only their mean is trained, so a shift in one of them is free,
        and would change what its logits mean.
        """
        groups = self.by_choice(outputs)
        averages = [group.mean(2, keepdim=True) for group in groups]
        common = th.cat(averages, 1).mean(1)  # (batch, 1, outputs)
        effects = [(group - average).flatten(1, 2) for group, average in zip(groups, averages, strict=True)]
        return common + th.cat(effects, 1) / len(self.offsets)

    def choose(self, ranks: th.Tensor, legal: th.Tensor | None) -> th.Tensor:
        ranks = ranks if legal is None else ranks.masked_fill(~legal, -th.inf)
        return th.cat([group.argmax(2) for group in self.by_choice(ranks)], 1)

    def score(self, outputs: th.Tensor, actions: th.Tensor) -> th.Tensor:
        common = outputs.mean(1, keepdim=True)
        groups, taken = self.by_choice(outputs - common), actions.split([count for count, _ in self._groups], 1)
        effects = [
            group.gather(2, options[:, :, None, None].expand(-1, -1, 1, outputs.shape[2])).sum((1, 2))
            for group, options in zip(groups, taken, strict=True)
        ]
        return sum(effects, common[:, 0])

    def random(self, generator: np.random.Generator, count: int, legal: np.ndarray | None) -> np.ndarray:
        scores = generator.random((count, self.n))
        return self.choose(th.from_numpy(scores if legal is None else scores + legal), None).numpy()

    def to_env(self, actions: Any) -> Any:
        return self._choices.to_env(actions)

    def from_env(self, actions: Any) -> np.ndarray:
        return self._choices.from_env(actions)

    def by_choice(self, values: th.Tensor) -> list[th.Tensor]:
        pieces = values.split([count * size for count, size in self._groups], 1)
        return [piece.unflatten(1, shape) for piece, shape in zip(pieces, self._groups, strict=True)]
