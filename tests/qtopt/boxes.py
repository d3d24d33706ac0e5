"""A task with Box actions whose values are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.dqn.tables import episode


class TwoPeaks(gym.Env):
    """State 0 leads to state 1, which ends. Each pays 0.5 at its best action, 13 or 7, and less around it."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(0, 20, (1,))
    peaks = np.array([13.0, 7.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        state, self.state = self.state, 1
        return 1, self.reward(state, action[0]), state == 1, False, {}

    def reward(self, state, action):
        return 0.5 - abs(action - self.peaks[state]) / 26

    def random_episodes(self, count):
        pairs = np.random.default_rng(0).uniform(0, 20, (count, 2))
        return [episode([0, 1, 1], pair[:, None], self.reward(np.arange(2), pair), True) for pair in pairs]


def spaces_only(n_observed, action_space):
    env = TwoPeaks()
    env.observation_space, env.action_space = spaces.Box(-9, 9, (n_observed,)), action_space
    return env
