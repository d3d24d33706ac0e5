"""Goal tasks whose distances and future states are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.dqn.tables import episode


class Ring(gym.Env):
    """Moves on by one state with probability ``speed``, whatever the action. Observations are one-hot pairs."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, size, speed):
        self.size, self.speed = size, speed
        self.observation_space = spaces.Box(0, 1, (2 * size,))

    def observe(self, states, goals):
        return np.hstack([np.eye(self.size, dtype=np.float32)[each] for each in (states, goals)])

    def walk(self, n_steps):
        rng = np.random.default_rng(0)
        states = np.cumsum(rng.random(n_steps + 1) < self.speed) % self.size
        return episode(self.observe(states, 0 * states), rng.uniform(-1, 1, (n_steps, 1)), np.zeros(n_steps))

    def exact_ratios(self, gamma):
        """``[state, goal]``. In the long run each state is a goal equally often."""
        stay = np.eye(self.size)
        moves = (1 - self.speed) * stay + self.speed * np.roll(stay, 1, axis=1)
        return (1 - gamma) * moves @ np.linalg.inv(stay - gamma * moves) * self.size

    def learned_ratios(self, model):
        states, goals = np.indices((self.size, self.size)).reshape(2, -1)
        return model.density_ratio(self.observe(states, goals), np.zeros(len(states))).reshape(self.size, self.size)


class Scripted(gym.Env):
    """Walks along ``path`` again and again, towards the goal ``offset``. The end is a time limit."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, path, offset=0.0, flat=False, success_key="is_success"):
        self.path, self.goal = np.float32(path) + np.float32(offset), np.full(2, offset, np.float32)
        self.flat, self.success_key = flat, success_key
        pair = spaces.Box(-np.inf, np.inf, (2,))
        entries = spaces.Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], pair))
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,)) if flat else entries

    def observe(self):
        position = self.path[self.t]
        if self.flat:
            return np.float32([self.t, *position, *self.goal])
        return {"observation": np.float32([self.t, 7]), "achieved_goal": position, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        info = {self.success_key: bool(np.all(self.path[self.t] == self.goal))}
        return self.observe(), 0.0, False, self.t == len(self.path) - 1, info


class Point(gym.Env):
    """Moves in a square of side 0.1 that lies far from the origin, as Fetch's gripper does."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Box(1.3, 1.4, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.state = 0, self.np_random.uniform(1.3, 1.4, 4).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.t += 1
        self.state[:2] = (self.state[:2] + 0.015 * action).clip(1.3, 1.4)
        return self.state.copy(), 0.0, False, self.t == 20, {}
