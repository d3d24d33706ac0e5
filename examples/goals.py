"""Steer a robot to any point in a room. CLearning needs no reward for that, only the goal in the observation."""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_qext import CLearning

SPEED, NEAR, EPISODE_LENGTH = 0.15, 0.15, 30


class Room(gym.Env):
    """The action is the robot's velocity. The goal that it has achieved is its position."""

    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1, (2,), np.float32) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.n_steps = 0
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + SPEED * action, -1, 1)
        self.n_steps += 1
        info = {"is_success": bool(np.linalg.norm(self.position - self.goal) < NEAR)}
        return self.observe(), 0.0, False, self.n_steps == EPISODE_LENGTH, info

    def observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}


def ends_at_goal(model, seed):
    env = Room()
    observation, _ = env.reset(seed=seed)
    for _ in range(EPISODE_LENGTH):
        action, _ = model.predict(observation, deterministic=True)
        observation, _, _, _, info = env.step(action)
    return info["is_success"]


def main(steps):
    model = CLearning("MultiInputPolicy", Room(), seed=0).learn(steps)
    print(f"Ended at the goal in {sum(ends_at_goal(model, seed) for seed in range(1_000, 1_050))} of 50 episodes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6_000, help="env steps to train for")
    main(parser.parse_args().steps)
