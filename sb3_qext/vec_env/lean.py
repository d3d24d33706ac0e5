"""The VecEnv around a single env, and around the Zoo's."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

_IMMUTABLE = frozenset([bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64])


class LeanVecEnv(DummyVecEnv):
    """SB3's ``DummyVecEnv`` without its needless deep copies, which take longer than a step of CartPole does."""

    def step_wait(self) -> VecEnvStepReturn:
        infos = []
        for index, env in enumerate(self.envs):
            observation, self.buf_rews[index], terminated, truncated, given = env.step(self.actions[index])
            info = _copied(dict(given)) if given else {}
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_dones[index] = done = terminated or truncated
            if done:
                info["terminal_observation"] = _copied(observation)
                observation, self.reset_infos[index] = env.reset()
            self._save_obs(index, observation)
            infos.append(info)
        self.buf_infos = infos
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), infos

    def _obs_from_buf(self) -> Any:
        if (whole := self.buf_obs.get(None)) is not None:  # type: ignore[call-overload]
            return whole.copy()
        return super()._obs_from_buf()


def _copied(value: Any) -> Any:
    """A deep copy, made quickly of the kinds of values that most envs give."""
    kind = type(value)
    if kind is dict:
        return {key: each if type(each) in _IMMUTABLE else _copied(each) for key, each in value.items()}
    return value.copy() if kind is np.ndarray and not value.dtype.hasobject else deepcopy(value)
