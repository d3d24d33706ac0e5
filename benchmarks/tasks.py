"""The envs and stored steps that benchmarks share."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack


def make_env(name: str, n_envs: int = 1) -> VecEnv:
    """A Gymnasium id, ``Bits`` (a goal Dict), an Atari id under SB3's wrappers, or ``native:`` and an Atari id."""
    if name.startswith("native:"):
        from sb3_qext.envs.atari import AtariVecEnv

        return AtariVecEnv(name.removeprefix("native:"), n_envs, seed=0)
    if "NoFrameskip" in name:
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        return VecFrameStack(make_atari_env(name, n_envs, seed=0), 4)
    if name == "Bits":
        return make_vec_env(lambda: BitFlippingEnv(12, max_steps=50), n_envs, seed=0)
    if name.startswith(("PointMaze", "Fetch")):
        gym.register_envs(__import__("gymnasium_robotics"))
    return make_vec_env(name, n_envs, seed=0)


def policy_for(env: VecEnv | gym.Env) -> str:
    """The name of the policy that suits ``env``."""
    if isinstance(env.observation_space, gym.spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if len(env.observation_space.shape or ()) == 3 else "MlpPolicy"


def fill(buffer: Any, env: VecEnv, n_steps: int, n_distinct: int = 3_000) -> None:
    """Add ``n_steps`` to a buffer by repeating a few thousand steps of random play."""
    steps, observation = [], env.reset()
    for _ in range(n_distinct):
        actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        following, rewards, dones, infos = env.step(actions)
        steps.append((observation, following, actions, rewards, dones, infos))
        observation = following
    for number in range(n_steps // env.num_envs):
        buffer.add(*steps[number % n_distinct])
