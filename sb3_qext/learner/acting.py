"""Choosing actions quickly, one batch shape at a time, or through the user's own ``predict``."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th

from sb3_qext.compile import ChangeOver, Mode, Runner
from sb3_qext.core.draws import Draws
from sb3_qext.core.observations import ACTION_MASK, STATE, Arrays, unkeyed
from sb3_qext.learner.policy import Policy, take_response

if TYPE_CHECKING:
    from sb3_qext.compile.guard import Guard


class Actor:
    """
    ``policy.respond`` behind a runner, for observations that look like ``example``.

    :param guard: Over the policy's acting modules, if it may be compiled
    """

    def __init__(
        self,
        policy: Policy,
        example: Arrays,
        draws: Draws,
        deterministic: bool,
        guard: "Guard | None",
        change_over: ChangeOver,
    ) -> None:
        keys = list(example)

        def respond(draws: Draws, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
            return policy.respond(dict(zip(keys, tensors, strict=True)), None if deterministic else draws)

        self.runner = Runner(respond, draws, change_over, "the choice of actions", for_host=True)
        self._policy, self._guard = policy, guard
        self._arrays = {key: np.empty(array.shape, array.dtype) for key, array in example.items()}
        self._tensors = list(map(th.from_numpy, self._arrays.values()))

    def is_outdated(self) -> bool:
        """Whether the policy has changed in a way that compiled code would miss."""
        return self._guard is not None and self._guard.changed()

    def fits(self, policy: Policy, observations: Arrays) -> bool:
        """Whether it was made for this policy, and for these keys, shapes and types."""
        for key, array in observations.items():
            if (own := self._arrays.get(key)) is None or own.shape != array.shape or own.dtype != array.dtype:
                return False
        return policy is self._policy and len(observations) == len(self._arrays)

    def __call__(self, observations: Arrays, mode: Mode) -> np.ndarray:
        self.runner.mode = mode
        for key, array in observations.items():
            self._arrays[key][...] = array
        return take_response(self.runner(*self._tensors), observations)


class WatchedChoice:
    """Chooses the best actions as ``best`` does, and can tell afterwards whether exploration has kept them."""

    def __init__(self, best: Callable[[Arrays], np.ndarray]) -> None:
        self._best = best
        self._chosen: np.ndarray | None = None

    def __call__(self, observations: Arrays) -> np.ndarray:
        self._chosen = self._best(observations)
        return self._chosen.copy()

    def matches(self, actions: np.ndarray) -> np.ndarray | bool:
        """For each env, whether its action is the best one. Where that was never asked for, it is not."""
        if self._chosen is None or self._chosen.shape != actions.shape:
            return False
        same = actions == self._chosen
        return same if same.ndim == 1 else same.all(1)


def ask_users_predict(predict: Callable[..., Any], policy: Policy, observations: Arrays, **named: Any) -> np.ndarray:
    """
    The encoded actions that a user's override of ``predict`` chooses. It gets observations in SB3's form.

    A recurrent policy's next state is written over the one among the observations.

    :param named: Its other arguments
    """
    given = unkeyed(observations)
    if ACTION_MASK in observations:
        parameters = inspect.signature(predict).parameters.values()
        if any(each.name == "action_masks" or each.kind == each.VAR_KEYWORD for each in parameters):
            named["action_masks"] = observations[ACTION_MASK]
        else:  # they reach our own predict inside the observation
            given = {key: array for key, array in observations.items() if key != STATE}
    if STATE in observations:
        actions, (observations[STATE][:],) = predict(given, **named | {"state": (observations[STATE].copy(),)})
    else:
        actions = predict(given, **named)[0]
    return policy.actions.from_env(np.asarray(actions))
