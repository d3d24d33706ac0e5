"""Scores of a deterministic policy over fresh episodes."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize


class Score(NamedTuple):
    """Means over episodes. ``success`` is that of the last step, and NaN if the env reports none."""

    reward: float
    success: float


def evaluate(model: Any, env: VecEnv, n_episodes: int, normalizer: VecNormalize | None = None) -> Score:
    """Each env plays the same number of episodes, so that short ones do not count more often."""
    left = np.full(env.num_envs, n_episodes // env.num_envs)
    total, successes, observations = 0.0, [], env.reset()
    while left.any():
        seen = observations if normalizer is None else normalizer.normalize_obs(observations)
        observations, rewards, dones, infos = env.step(model.predict(seen, deterministic=True)[0])
        total += rewards[left > 0].sum()
        for index in np.flatnonzero(dones & (left > 0)):
            successes.append(infos[index].get("is_success", infos[index].get("success", np.nan)))
            left[index] -= 1
    return Score(float(total) / len(successes), float(np.mean(successes)))
