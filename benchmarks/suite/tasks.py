"""The tasks of the suite. Importing this registers them as ``suite/<name>-v0``, as ``--gym-packages`` needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class Task(NamedTuple):
    """
    :param random: The mean return of random play, which ``python -m benchmarks.suite.tasks`` measures
    :param best: The best known mean return, or for MinAtar that of the tuned Rainbow in docs/results.md
    :param episodes: How many score the final model
    """

    make: Callable[[], gym.Env]
    steps: int
    random: float
    best: float
    episodes: int = 100

    def score(self, mean_return: float) -> float:
        """0 for random play and 1 for the best known, clipped to that range."""
        return float(np.clip((mean_return - self.random) / (self.best - self.random), 0, 1))


class Bsuite(gym.Env):
    """
    One of bsuite's envs (Osband et al. 2020), with the noise or the scale that its variants put on the rewards.
    """

    def __init__(self, name: str, noise: float = 0, scale: float = 1) -> None:
        self.name, self.noise, self.scale = name, noise, scale
        self.env = self._make(0)
        self.observation_space = gym.spaces.Box(0, 1, self.env.observation_spec().shape)
        self.action_space = gym.spaces.Discrete(self.env.action_spec().num_values)

    def _make(self, seed: int) -> Any:
        from bsuite.environments import catch, deep_sea

        return catch.Catch(seed=seed) if self.name == "catch" else deep_sea.DeepSea(10, seed=seed, mapping_seed=42)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.env = self._make(seed)
        return self.env.reset().observation.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        step = self.env.step(int(action))
        reward = self.scale * step.reward + (self.noise and self.noise * self.np_random.normal())
        return step.observation.copy(), reward, step.last(), False, {}


class OtherUnits(gym.Wrapper):
    """Box observations times 1,000 plus 5,000, and rewards divided by 1,000. Scores stay in the env's units."""

    def __init__(self, env: gym.Env) -> None:
        space = env.observation_space
        if isinstance(space, gym.spaces.Box):
            other = gym.spaces.Box(-np.inf, np.inf, space.shape)
            env = gym.wrappers.TransformObservation(env, lambda raw: np.float32(raw) * 1_000 + 5_000, other)
        super().__init__(gym.wrappers.TransformReward(env, lambda reward: float(reward) / 1_000))


def _gymnasium(name: str, **kwargs: Any) -> Callable[[], gym.Env]:
    return lambda: gym.make(name, **kwargs)


def _minigrid(name: str) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


def _minatar(game: str) -> gym.Env:
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 5_000)


#: The defaults were chosen on these
TUNING = {
    "CartPole": Task(_gymnasium("CartPole-v1"), 50_000, 23.7, 500),
    "MountainCar": Task(_gymnasium("MountainCar-v0"), 100_000, -200, -99),
    "LunarLander": Task(_gymnasium("LunarLander-v3"), 100_000, -192, 257),
    "Taxi": Task(_gymnasium("Taxi-v4"), 100_000, -777, 7.9),
    "DoorKey": Task(lambda: _minigrid("DoorKey-5x5"), 60_000, 0.04, 0.965),
    "DeepSea": Task(lambda: Bsuite("deep_sea"), 50_000, 0, 0.99),
    "CatchNoise": Task(lambda: Bsuite("catch", noise=0.3), 30_000, -0.6, 1, 1_000),
    "Breakout": Task(lambda: _minatar("breakout"), 500_000, 0.4, 17.3),
}
#: These are run only to report
HELD_OUT = {
    "Acrobot": Task(_gymnasium("Acrobot-v1"), 100_000, -497, -72),
    "FrozenLake8x8": Task(_gymnasium("FrozenLake8x8-v1"), 100_000, 0, 0.9, 1_000),
    "CliffWalking": Task(_gymnasium("CliffWalking-v1", max_episode_steps=200), 30_000, -2_030, -13),
    "Blackjack": Task(_gymnasium("Blackjack-v1"), 30_000, -0.4, -0.04, 5_000),
    "Empty8x8": Task(lambda: _minigrid("Empty-8x8"), 60_000, 0.07, 0.96),
    "Catch": Task(lambda: Bsuite("catch"), 20_000, -0.6, 1),
    "CatchScale": Task(lambda: Bsuite("catch", scale=1_000), 20_000, -600, 1_000),
    "SpaceInvaders": Task(lambda: _minatar("space_invaders"), 500_000, 4.5, 75.3),
}
TASKS = TUNING | HELD_OUT


def env_id(name: str) -> str:
    """The id under which a task is registered."""
    return f"suite/{name}-v0"


def random_return(task: Task, n_episodes: int) -> float:
    """The mean return of uniform random actions."""
    env, total = task.make(), 0.0
    env.action_space.seed(0)
    for seed in range(n_episodes):
        env.reset(seed=seed)
        done = False
        while not done:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, done = total + float(reward), terminated or truncated
    return total / n_episodes


if __name__ == "__main__":
    for name, task in TASKS.items():
        print(f"{name}: {random_return(task, task.episodes):.3g}")
else:
    for name, task in TASKS.items():
        gym.register(env_id(name), lambda make=task.make, **_: make(), disable_env_checker=True)
