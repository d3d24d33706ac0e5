"""Choosing actions quickly, one batch shape at a time."""

from collections.abc import Callable

import numpy as np
import torch as th

from sb3_qext.common.observations import ACTION_MASK, Arrays, to_tensors
from sb3_qext.common.policy import Policy
from sb3_qext.common.runner import Draws, Runner, Watch


class ActionRunner:
    """
    ``policy.act`` behind a runner, for observations that look like ``example``.

    :param draws: The source of any noise
    """

    def __init__(self, policy: Policy, example: Arrays, draws: Draws, deterministic: bool) -> None:
        keys = list(example)

        def act(draws: Draws, *tensors: th.Tensor) -> tuple[th.Tensor]:
            return (policy.act(dict(zip(keys, tensors, strict=True)), None if deterministic else draws),)

        self.watch = Watch(policy.acting_network)
        self.runner = Runner(act, draws, self.watch)
        self._device = draws.device
        self._form = self._form_of(example)

    def fits(self, observations: Arrays) -> bool:
        """Whether these have the keys, shapes and types that the runner was made for."""
        return self._form_of(observations) == self._form

    def __call__(self, observations: Arrays) -> np.ndarray:
        (actions,) = self.runner(*to_tensors(observations, self._device).values())
        return (actions if actions.is_cpu else actions.cpu()).numpy()

    @staticmethod
    def _form_of(observations: Arrays) -> list[tuple[object, ...]]:
        return [(key, array.shape, array.dtype) for key, array in observations.items()]


def epsilon_greedy(
    policy: Policy,
    greedy: Callable[[Arrays], np.ndarray],
    observations: Arrays,
    epsilon: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each row tosses its own coin. ``greedy`` is not called if every row explores."""
    if epsilon == 0:
        return greedy(observations)
    count = len(next(iter(observations.values())))
    # With few envs, a list is several times as fast as NumPy.
    exploits = [coin >= epsilon for coin in rng.random(count).tolist()]
    if all(exploits):
        return greedy(observations)
    actions = policy.actions.random(rng, count, observations.get(ACTION_MASK))
    if any(exploits):
        actions[exploits] = greedy(observations)[exploits]
    return actions
