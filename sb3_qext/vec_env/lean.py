"""The VecEnv around a single env, and around the Zoo's."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_qext.core.infos import ArrayInfos
from sb3_qext.core.observations import WHOLE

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

    @property
    def gives_arrays(self) -> bool:
        """Whether :meth:`step_arrays` serves these observations, which it does unless they are a Dict or a Tuple."""
        return None in self.buf_obs

    def step_arrays(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, ArrayInfos]:
        """As ``step``, but with no dict for each env."""
        rows, n_envs = self.buf_obs[None], self.num_envs  # type: ignore[index]
        rewards, dones, timeouts = np.empty(n_envs, np.float32), np.zeros(n_envs, bool), np.zeros(n_envs, bool)
        episodes, successes, firsts = [], [], {}
        for index, env in enumerate(self.envs):
            rows[index], rewards[index], terminated, truncated, info = env.step(actions[index])
            if info and info.get("episode") is not None:
                episodes.append(_copied(info["episode"]))
            if terminated or truncated:
                dones[index], timeouts[index] = True, not terminated
                if info.get("is_success") is not None:
                    successes.append(_copied(info["is_success"]))
                first, self.reset_infos[index] = env.reset()
                firsts[index] = np.array(first)
        observation = finals = rows.copy()
        if firsts:
            for index, first in firsts.items():
                rows[index] = first
            observation = rows.copy()
        return observation, rewards, dones, ArrayInfos(timeouts, {WHOLE: finals}, episodes, successes)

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
