"""The two halves of an env step on the learner's side: choosing the actions, and storing what came of them."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise

from sb3_qext.core.generators import Generators
from sb3_qext.core.observations import Arrays
from sb3_qext.learner.acting import WatchedChoice
from sb3_qext.learner.action_rule import ActionRule
from sb3_qext.learner.memory.state import Choose, RunningState
from sb3_qext.learner.policy import Policy
from sb3_qext.replay import access
from sb3_qext.vec_env import EnvAdapter
from sb3_qext.vec_env.backlog import Row


class Collector:
    """Owns what must be remembered from one half to the other, and from step to step. It is made anew after a break."""

    def __init__(self, policy: Policy, n_envs: int, generators: Generators) -> None:
        self._generators = generators
        #: The state of a recurrent policy
        self.running = RunningState(n_envs, policy.state_size) if policy.is_recurrent else None
        #: For each env, whether the action that is yet to be stored is known to be the policy's best
        self._greedy: np.ndarray | bool = False

    def choose(
        self,
        policy: Policy,
        best: Choose,
        observations: Arrays,
        warms_up: bool,
        epsilon: float | None,
        episode_starts: np.ndarray | None,
        noise: ActionNoise | None,
        marks_greedy: bool,
    ) -> np.ndarray:
        """
        An encoded action for each env.

        :param best: From observations to the policy's best actions
        :param warms_up: Whether the actions are uniformly random, under any action rule
        :param epsilon: ``None`` where ``best`` does the exploring itself
        :param marks_greedy: Whether the buffer is to learn which actions were the best ones
        """
        rng, running, self._greedy = self._generators.exploration, self.running, False
        if running is not None:
            best = running.advance(best, observations)
        if warms_up:
            actions = ActionRule.explore(policy.action_rule, best, observations, policy.actions, 1.0, rng)
        elif epsilon is None:
            actions = best(observations)
        elif marks_greedy and noise is None:
            watched = WatchedChoice(best)
            actions = policy.action_rule.explore(watched, observations, policy.actions, epsilon, rng, episode_starts)
            self._greedy = watched.matches(actions)
        else:
            actions = policy.action_rule.explore(best, observations, policy.actions, epsilon, rng, episode_starts)
        if noise is not None:
            with self._generators.as_numpy_global():
                actions = (actions + np.reshape(noise(), (len(actions), -1))).clip(-1, 1)
        if running is not None:
            running.note(actions)
        return actions

    def store(
        self,
        buffer: ReplayBuffer,
        adapter: EnvAdapter,
        step: tuple[Arrays, Arrays, np.ndarray],
        actions: np.ndarray,
        dones: np.ndarray,
        infos: Any,
    ) -> Row | None:
        """
        Store a step, and return the row that the buffer has got, if any.

        :param step: What the adapter has read of it
        """
        greedy, self._greedy = self._greedy, False
        observation, successor, rewards = step
        if row := adapter.row_to_store((observation, successor, actions, rewards, dones, infos, greedy)):
            access.add_step(buffer, *row)
        if self.running is not None:
            self.running.clear(dones)
        return row
