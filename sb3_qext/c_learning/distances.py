"""How near an agent comes to its goals."""

import contextlib
import functools
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext.core.arguments import COUNT
from sb3_qext.core.observations import Arrays, keyed
from sb3_qext.replay.goals import GoalLayout, GoalSlice, reported_success, stack_options
from sb3_qext.vec_env import EnvAdapter


class GoalDistanceCallback(BaseCallback):
    """
    Logs rolling means over episodes, for any SB3 agent: ``rollout/success_rate``, and the initial, final, average
    and minimum distance to the goal, and initial minus final, as ``<prefix>/initial_distance`` and so on.

    Distances are Euclidean, in the env's units. An episode's first and last observations count.

    :param state_dim: For flat ``[state, goal]`` observations, the length of the state
    :param goal_slice: For flat observations, the ``(start, stop)`` of the achieved goal in the state
    :param coordinates: The coordinates of the goal that count; by default all
    :param window: The number of episodes in each mean
    :param prefix: What the logged keys of the distances begin with
    """

    def __init__(
        self,
        state_dim: int | None = None,
        goal_slice: GoalSlice = None,
        coordinates: Sequence[int] | None = None,
        window: int = 100,
        prefix: str = "goal",
    ) -> None:
        super().__init__()
        self.state_dim, self.goal_slice, self.prefix = state_dim, goal_slice, prefix
        self.coordinates = slice(None) if coordinates is None else list(coordinates)
        window = COUNT.check("window", window)
        self._recent: defaultdict[str, deque[float]] = defaultdict(functools.partial(deque, maxlen=window))
        self._running: list[list[float]] = []

    def _on_training_start(self) -> None:
        self._normalize = self.model.get_vec_normalize_env()
        self._adapter = EnvAdapter(self.training_env)
        stack = stack_options(self._adapter.stacks)
        self._goals = GoalLayout(self.training_env.observation_space, self.state_dim, self.goal_slice, **stack)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(self._adapter.watching())
        first = self._distances(self.model._last_obs).tolist()
        if restarts := self.locals.get("reset_num_timesteps", True):
            self._recent.clear()  # as SB3 does with its own rolling means
        # Where a second learn() goes on with an episode, so do its distances.
        if restarts or [distances[-1] for distances in self._running] != first:
            self._running[:] = [[distance] for distance in first]

    def _on_step(self) -> bool:
        dones, infos = self.locals["dones"], self.locals["infos"]
        finals = self._adapter.final_observations(dones, infos)
        for env, distance in enumerate(self._distances(self.locals["new_obs"]).tolist()):
            if dones[env]:
                last: Any = (
                    self._measure({key: value[None] for key, value in finals[env].items()}) if env in finals else []
                )
                self._record([*self._running[env], *last], infos[env])
                self._running[env] = []
            self._running[env].append(distance)
        return True

    def _on_training_end(self) -> None:
        self._watching.close()

    def _distances(self, observation: Any) -> np.ndarray:
        return self._measure(keyed(observation if self._normalize is None else self._normalize.old_obs))

    def _measure(self, observation: Arrays) -> np.ndarray:
        offsets = self._goals.achieved(observation).astype(float) - self._goals.desired(observation)
        return np.sqrt(np.square(offsets.reshape(len(offsets), -1)[:, self.coordinates]).sum(axis=1))

    def _record(self, distances: list[float], info: dict[str, Any]) -> None:
        found = {
            f"{self.prefix}/initial_distance": distances[0],
            f"{self.prefix}/final_distance": distances[-1],
            f"{self.prefix}/average_distance": statistics.fmean(distances),
            f"{self.prefix}/minimum_distance": min(distances),
            f"{self.prefix}/delta_distance": distances[0] - distances[-1],
        }
        if (success := reported_success(info)) is not None:
            found["rollout/success_rate"] = float(success)
        for name, value in found.items():
            self._recent[name].append(value)
            self.logger.record(name, statistics.fmean(self._recent[name]))
