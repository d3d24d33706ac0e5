"""The env of ``enjoy`` and ``record_video``, which build it from the saved config without knowing the algorithm."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_qext.zoo.envs import NATIVE_ATARI, OURS, native_atari
from sb3_qext.zoo.masks import attach_masks


def with_our_test_envs(create_test_env: Callable[..., VecEnv]) -> Callable[..., VecEnv]:
    """Extend the Zoo's ``create_test_env``. For a config that is not ours, it does what it did."""

    @functools.wraps(create_test_env)
    def create(*args: Any, **kwargs: Any) -> VecEnv:
        call = inspect.signature(create_test_env).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        config = given["hyperparams"] or {}
        if OURS not in config:
            return create_test_env(*args, **kwargs)
        # record_video overlooks the config's env_kwargs.
        given["env_kwargs"] = env_kwargs = config.get("env_kwargs", {}) | (given["env_kwargs"] or {})
        if config.get(NATIVE_ATARI):
            shown = {"render_mode": "human"} if given["should_render"] else {}
            given["vec_env_cls"] = native_atari(given["env_id"], shown | env_kwargs, given["log_dir"])
        return attach_masks(create_test_env(**given))

    return create
