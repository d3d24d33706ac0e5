"""A Gymnasium ``VectorEnv`` behind SB3's VecEnv interface. The subclasses in ``autoreset.py`` start new episodes."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_qext.core.infos import ArrayInfos, Infos
from sb3_qext.core.observations import WHOLE, Arrays, unkeyed
from sb3_qext.vec_env.masks import FINAL_MASK, has_masks
from sb3_qext.vec_env.nested import flat_observation, flat_space, is_flat


class VectorStep(NamedTuple):
    """
    What a vector env has given, before any reset of ours.

    :param envs: The indices at which ``ended`` is true
    :param given: The env's own infos
    :param episodes: By env, the statistics of each episode that we have seen end
    """

    observation: Arrays
    rewards: np.ndarray
    ended: np.ndarray
    envs: np.ndarray
    timeouts: np.ndarray
    given: Any
    episodes: dict[int, dict[str, Any]]


def vector_layers(env: Any) -> list[Any]:
    """A vector env and all that it wraps, from the outside in."""
    return [env, *vector_layers(env.env)] if isinstance(env, VectorWrapper) else [env]


def is_pool(env: Any) -> bool:
    """Whether ``env`` is an EnvPool pool, whose classes are made at run time."""
    return hasattr(type(env), "all_env_ids")


def split_infos(infos: dict[str, Any] | Infos, n_envs: int, envs: np.ndarray | None = None) -> Infos:
    """
    One dict for each env, from Gymnasium's one dict of arrays, where ``"_key"`` tells which envs have ``"key"``.

    :param envs: The indices of the only envs that are wanted
    """
    chosen = np.arange(n_envs) if envs is None else envs
    split: Infos = [{} for _ in range(len(chosen))]
    if isinstance(infos, list):  # SuperSuit's worker processes reset with one entry for each process, not each env
        return [dict(infos[env]) for env in chosen] if len(infos) == n_envs else split
    for key, values in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(values, dict):
            values = split_infos(values, n_envs, chosen)
        elif getattr(values, "shape", ())[:1] == (n_envs,):
            values = values[chosen].tolist() if values.ndim == 1 else np.asarray(values[chosen])
        elif isinstance(values, list | tuple) and len(values) == n_envs:
            values = [values[env] for env in chosen]
        else:
            values = [values] * len(chosen)
        present = infos.get(f"_{key}")
        for place in range(len(chosen)) if present is None else np.asarray(present)[chosen].nonzero()[0].tolist():
            split[place][key] = values[place]
    return split


class GymVecEnv(VecEnv):
    """
    Gives what a ``DummyVecEnv`` of monitored envs would: final observations, time limits and episode statistics.

    :param vector: The vector env
    :param monitor: Whether to report ``info["episode"]``, unless the env does so itself
    """

    #: Whether it has ``step_arrays``, a ``step`` that gives :class:`ArrayInfos`
    gives_arrays = False

    def __init__(self, vector: Any, monitor: bool = True) -> None:
        self.vector = vector
        self._layers = vector_layers(vector)
        self._base = self._layers[-1]
        #: The single envs, if they live in this process
        self.envs: list[gym.Env] = self._base.envs if isinstance(self._base, SyncVectorEnv) else []
        self.num_envs = getattr(vector, "num_envs", None) or len(vector)
        # SuperSuit and older EnvPools have only the spaces of a single env, under the plain names.
        observations = getattr(vector, "single_observation_space", vector.observation_space)
        actions = getattr(vector, "single_action_space", vector.action_space)
        super().__init__(self.num_envs, observations if is_flat(observations) else flat_space(observations), actions)

        #: The number of frames in an observation, where the emulator stacks them
        self.n_stack = _emulators_stack(self._base, observations)
        self._masked = has_masks(self)
        self._reports_episodes = (
            any(isinstance(layer, gym.wrappers.vector.RecordEpisodeStatistics) for layer in self._layers)
            or any(self._wrapped_in(Monitor))
            or any(self._wrapped_in(gym.wrappers.RecordEpisodeStatistics))
        )
        self._monitors = monitor and not self._reports_episodes
        self._returns, self._began_at, self._n_steps = np.zeros(self.num_envs), np.zeros(self.num_envs, int), 0
        self._start_time = time.time()

    def reset(self) -> Any:
        observation, infos = self._reset_all(self._seeds[0], self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = split_infos(infos, self.num_envs)
        self._restart_counts(slice(None))
        return unkeyed(self._read(observation))

    def step_async(self, actions: np.ndarray) -> None:
        if isinstance(self.action_space, gym.spaces.Dict | gym.spaces.Tuple):  # it takes one, with a batch in each part
            batch: Any = create_empty_array(self.action_space, self.num_envs)
            actions = concatenate(self.action_space, actions, batch)  # type: ignore[assignment]
        self._actions = actions

    def _step(self) -> VectorStep:
        observation, rewards, terminated, truncated, given = self.vector.step(self._actions)
        terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
        ended, timeouts = terminated | truncated, truncated > terminated
        envs = ended.nonzero()[0]
        episodes = self._monitor(rewards, envs, timeouts, given) if self._monitors else {}
        rewards = np.array(rewards, np.float32)
        return VectorStep(self._read(observation), rewards, ended, envs, timeouts, given, episodes)

    def _infos(self, step: VectorStep, envs: np.ndarray | None = None) -> Infos:
        """Those of all envs, or of the chosen ones, with their time limits."""
        infos = split_infos(step.given, self.num_envs, envs)
        for info, timed_out in zip(
            infos, (step.timeouts if envs is None else step.timeouts[envs]).tolist(), strict=True
        ):
            info["TimeLimit.truncated"] = timed_out
        return infos

    def _add_endings(self, step: VectorStep, infos: Infos) -> None:
        """Give the infos of the envs that have ended their statistics, and the states in which they still are."""
        masks = self.env_method("action_masks") if self._masked and step.timeouts.any() else None
        for env, info in zip(step.envs.tolist(), infos, strict=True):
            if env in step.episodes:
                info.setdefault("episode", step.episodes[env])
            if masks is not None and step.timeouts[env]:
                info[FINAL_MASK] = np.array(masks[env])
            info["terminal_observation"] = unkeyed({key: rows[env].copy() for key, rows in step.observation.items()})

    def _array_infos(self, step: VectorStep) -> ArrayInfos:
        given = step.given
        if isinstance(given, dict) and "episode" not in given and "is_success" not in given:
            return ArrayInfos(step.timeouts, step.observation, list(step.episodes.values()))
        # As in SB3, an env's own statistics count even where no episode has ended.
        reports = given.get("_episode", "episode" in given) if isinstance(given, dict) else True
        envs = (step.ended | reports).nonzero()[0]
        infos = dict(zip(envs.tolist(), split_infos(given, self.num_envs, envs), strict=True))
        episodes = [info.get("episode", step.episodes.get(env)) for env, info in infos.items()]
        successes = [infos[env].get("is_success") for env in step.envs.tolist()]
        known = ([each for each in values if each is not None] for values in (episodes, successes))
        return ArrayInfos(step.timeouts, step.observation, *known)

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        return self.vector.reset(seed=seed, options=options)

    def _read(self, observation: Any) -> Arrays:
        if isinstance(observation, np.ndarray) and self.observation_space.dtype is not None:
            return {WHOLE: np.array(observation, self.observation_space.dtype, order="C")}
        return flat_observation(observation, self.observation_space)

    def _monitor(self, rewards: Any, envs: np.ndarray, timeouts: np.ndarray, given: Any) -> dict[int, dict[str, Any]]:
        """Add a step to the running episodes, and return the statistics of those that it ends in ``envs``."""
        self._returns += np.asarray(rewards)
        self._n_steps += 1
        if not len(envs):
            return {}
        returns, starts = np.rint(self._returns[envs] * 1e6) / 1e6, self._began_at[envs]
        seconds = round((time.time() - self._start_time) * 1e6) / 1e6  # both are rounded as in SB3's Monitor
        self._restart_counts(envs)
        rows = zip(envs.tolist(), returns.tolist(), starts.tolist(), strict=True)
        return {env: {"r": total, "l": self._n_steps - start, "t": seconds} for env, total, start in rows}

    def _restart_counts(self, envs: np.ndarray | slice) -> None:
        self._returns[envs], self._began_at[envs] = 0, self._n_steps

    def close(self) -> None:
        self.vector.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames = self.vector.render()
        return [frames] if isinstance(frames, np.ndarray) and frames.ndim == 3 else list(frames)

    # A name belongs to the single envs if they have it, and otherwise to the vector env or one of its wrappers.

    def has_attr(self, attr_name: str) -> bool:
        return self._in_single_envs(attr_name) or any(hasattr(layer, attr_name) for layer in self._layers)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._in_single_envs(attr_name):
            values = self._base.call("get_wrapper_attr", attr_name)
        else:
            values = [getattr(self._owner(attr_name), attr_name)] * self.num_envs
        return [values[env] for env in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if self.envs or self._in_single_envs(attr_name):
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)
        else:
            self._check_all(indices, attr_name)
            setattr(self._owner(attr_name), attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        chosen = list(self._get_indices(indices))
        # The vector env's own masks come first, since a wrapper may have changed the actions.
        if method_name == "action_masks" and any(hasattr(layer, method_name) for layer in self._layers):
            masks = np.reshape(self._owner(method_name).action_masks(), (self.num_envs, -1))
            return list(masks[chosen])
        if self.envs and self._in_single_envs(method_name):
            return [self.envs[env].get_wrapper_attr(method_name)(*args, **kwargs) for env in chosen]
        if not method_name.startswith("compute_"):  # the methods of a goal env change nothing
            self._check_all(chosen, method_name)
        if method_name == "action_masks" or self._in_single_envs(method_name):
            results = self._base.call(method_name, *args, **kwargs)
            return [results[env] for env in chosen]
        return [getattr(self._owner(method_name), method_name)(*args, **kwargs)] * len(chosen)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """``evaluate_policy`` asks for ``Monitor`` to learn whether it can count on ``info["episode"]``."""
        monitored = wrapper_class is Monitor and (self._monitors or self._reports_episodes)
        wrapped = self._wrapped_in(wrapper_class)
        return [monitored or wrapped[env] for env in self._get_indices(indices)]

    def _wrapped_in(self, wrapper_class: type[gym.Wrapper]) -> list[bool]:
        if isinstance(self._base, AsyncVectorEnv):  # its workers can only call the envs' own methods
            return [f"<{wrapper_class.__name__}<" in text for text in self._base.call("__str__")]
        return [is_wrapped(env, wrapper_class) for env in self.envs] or [False] * self.num_envs

    def _in_single_envs(self, name: str) -> bool:
        """Asking a worker for an attribute that it lacks would end it."""
        return isinstance(self._base, SyncVectorEnv | AsyncVectorEnv) and all(self._base.call("has_wrapper_attr", name))

    def _owner(self, name: str) -> Any:
        return next((layer for layer in self._layers if hasattr(layer, name)), self._base)

    def _check_all(self, indices: VecEnvIndices, name: str) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            raise NotImplementedError(
                f"{type(self._base).__name__} cannot reach {name!r} in only some of its envs. Leave out indices."
            )


def _emulators_stack(base: Any, observations: gym.Space) -> int | None:
    """How many frames ale_py or EnvPool stacks in an observation, unless a wrapper has changed its shape."""
    if observations.shape != getattr(base, "single_observation_space", base.observation_space).shape:
        return None
    if type(base).__module__.startswith("ale_py."):
        return base.single_observation_space.shape[0]
    return base.config.get("stack_num") if is_pool(base) else None
