"""The envs and stored steps that benchmarks share."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


class PlainAdapter(VecEnv):
    """
    The least that a user of SB3 or SBX must write to train on a Gymnasium vector env, which neither of them takes.

    An env that has ended spends its next step on the reset. That step is stored like any other, which is wrong, but
    costs no time.
    """

    def __init__(self, vector: gym.vector.VectorEnv) -> None:
        self.vector = vector
        super().__init__(vector.num_envs, vector.single_observation_space, vector.single_action_space)

    def reset(self) -> Any:
        return self.vector.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, _ = self.vector.step(self._actions)
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for env in dones.nonzero()[0]:
            infos[env] = {"terminal_observation": observations[env], "TimeLimit.truncated": not terminated[env]}
        return observations, rewards, dones, infos

    def close(self) -> None:
        self.vector.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.vector, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.vector, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return [getattr(self.vector, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs


def make_vector_env(name: str, n_envs: int, adapted: bool) -> Any:
    """Gymnasium's native vector env. A peer's is ``adapted``, and monitored so that it too logs its episodes."""
    vector = gym.make_vec(name, n_envs, vectorization_mode="vector_entry_point")
    return VecMonitor(PlainAdapter(vector)) if adapted else vector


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
