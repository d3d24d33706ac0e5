"""How each kind of vector env starts a new episode. SB3 wants that done within the step that ends the last one."""

from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_qext.core.infos import ArrayInfos, Infos
from sb3_qext.core.observations import Arrays, unkeyed
from sb3_qext.vec_env.vector import GymVecEnv, VectorStep, is_pool, split_infos, vector_layers

#: What these wrappers keep for each env. They clear it for all envs when only some are reset, so it is put back.
_RUNNING_TOTALS = {
    RecordEpisodeStatistics: ("episode_returns", "episode_lengths", "episode_start_times"),
    NormalizeReward: ("accumulated_reward",),
}


def is_vector_env(env: Any) -> bool:
    """Whether :func:`from_vector_env` takes ``env``."""
    return isinstance(env, VectorEnv) or is_supersuit_adapter(env) or is_pool(env)


def is_supersuit_adapter(env: Any) -> bool:
    """Whether ``env`` is SuperSuit's own VecEnv, which cannot be seeded and reports time limits as terminations."""
    return type(env).__module__ == "supersuit.vector.sb3_vector_wrapper"


def from_vector_env(env: Any, monitor: bool = True) -> GymVecEnv:
    """A VecEnv for a Gymnasium ``VectorEnv``, an EnvPool pool or one of SuperSuit's vector envs."""
    env = env.venv if is_supersuit_adapter(env) else env
    *wrappers, base = vector_layers(env)
    _check_lockstep(base)
    mode = _autoreset_mode(env, base)
    if mode is AutoresetMode.SAME_STEP:
        return SameStepVecEnv(env, monitor)
    if is_pool(env):
        return PoolVecEnv(env, monitor)
    # An AsyncVectorEnv with no shared memory would reset an env again in the next step.
    resets_some = isinstance(base, SyncVectorEnv) or (isinstance(base, AsyncVectorEnv) and base.shared_memory)
    if mode is AutoresetMode.DISABLED or (resets_some and all(map(_follows_partial_resets, wrappers))):
        return PartialResetVecEnv(env, monitor)
    return IdleStepVecEnv(env, monitor)


class SameStepVecEnv(GymVecEnv):
    """The env has reset already, and reports the final observations in its infos."""

    def step_wait(self) -> VecEnvStepReturn:
        step = self._step()
        infos = self._infos(step)
        for env, episode in step.episodes.items():
            infos[env].setdefault("episode", episode)
        for env in step.envs.tolist():
            info = infos[env]
            final = info.pop("final_obs", info.get("terminal_observation"))  # the second is SuperSuit's name
            last_info = info.pop("final_info", None) or {}
            self.reset_infos[env] = dict(info)
            info.update(last_info, **{"TimeLimit.truncated": info["TimeLimit.truncated"]})
            if final is not None:
                info["terminal_observation"] = unkeyed(self._read(final))
        return unkeyed(step.observation), step.rewards, step.ended, infos


class PartialResetVecEnv(GymVecEnv):
    """The envs that have ended are reset at once, and the others are left alone."""

    gives_arrays = True

    def step_wait(self) -> VecEnvStepReturn:
        step = self._step()
        infos, envs = self._infos(step), step.envs.tolist()
        self._add_endings(step, [infos[env] for env in envs])
        return self._restart(step), step.rewards, step.ended, infos

    def step_arrays(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, ArrayInfos]:
        """As ``step``, but with no dict for each env."""
        self.step_async(actions)
        infos = self._array_infos(step := self._step())
        return self._restart(step), step.rewards, step.ended, infos

    def _restart(self, step: VectorStep) -> Any:
        """The observation with a first one in the place of each final one."""
        if not len(step.envs):
            return unkeyed(step.observation)
        firsts, reset_infos = self._reset_some(step.ended)
        observation = {key: rows.copy() for key, rows in step.observation.items()}
        for key, rows in observation.items():
            rows[step.envs] = firsts[key]
        for env, info in zip(step.envs.tolist(), reset_infos, strict=True):
            self.reset_infos[env] = info
        return unkeyed(observation)

    def _reset_some(self, ended: np.ndarray) -> tuple[Arrays, Infos]:
        """The first observations and infos of the envs that have ended, and of no others."""
        totals = [
            (layer, name, getattr(layer, name).copy())
            for layer in self._layers
            for name in _RUNNING_TOTALS.get(type(layer), ())
        ]
        observation, given = self.vector.reset(options={"reset_mask": ended.copy()})
        for layer, name, before in totals:
            getattr(layer, name)[~ended] = before[~ended]
        firsts = {key: rows[ended] for key, rows in self._read(observation).items()}
        return firsts, split_infos(given, self.num_envs, ended.nonzero()[0])


class PoolVecEnv(PartialResetVecEnv):
    """An EnvPool pool. It steps envs by their ids, and was seeded for good when it was made."""

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        return self.vector.reset()

    def _reset_some(self, ended: np.ndarray) -> tuple[Arrays, Infos]:
        # These envs reset themselves in their next step. A reset() would restart an Atari game at each lost life.
        ids = ended.nonzero()[0]
        observation, *_, given = self.vector.step(np.asarray(self._actions)[ids], ids)
        return self._read(observation), split_infos(given, len(ids))

    def _monitor(self, rewards: Any, envs: np.ndarray, timeouts: np.ndarray, given: Any) -> dict[int, dict[str, Any]]:
        if "lives" in given and "terminated" in given:  # Atari: whole games count, with rewards that are not clipped
            rewards, envs = given["reward"], envs[((given["terminated"] != 0) | timeouts)[envs]]
        return super()._monitor(rewards, envs, timeouts, given)

    def get_images(self) -> list[np.ndarray | None]:
        return list(self.vector.render(self.vector.all_env_ids))


class IdleStepVecEnv(GymVecEnv):
    """
    An env that has ended spends the next step on its reset, while the others go on. It cannot be reset sooner.

    That idle step is the one whose ``done`` is true, so wrappers and recurrent policies see each new episode begin
    where SB3 has it begin. It pays nothing, and a :class:`Backlog` keeps it out of the replay buffer.
    """

    gives_arrays = True

    def __init__(self, vector: Any, monitor: bool = True) -> None:
        super().__init__(vector, monitor)
        self.n_resets = 0
        #: The next step reports the episodes that this one has ended.
        self.last_step = self._no_step()

    def reset(self) -> Any:
        self.last_step = self._no_step()
        self.n_resets += 1
        return super().reset()

    def step_wait(self) -> VecEnvStepReturn:
        last = self.last_step
        last_infos = self._infos(last, last.envs)
        self._add_endings(last, last_infos)
        infos = self._infos(step := self._step())
        for env in step.envs.tolist():
            infos[env].pop("episode", None)
        for env, last_info in zip(last.envs.tolist(), last_infos, strict=True):
            self.reset_infos[env], infos[env] = infos[env], last_info
        # The caller may write to what it gets, and the final observations are needed once more.
        observation = {key: rows.copy() for key, rows in step.observation.items()} if len(step.envs) else None
        return unkeyed(observation or step.observation), step.rewards, last.ended, infos

    def step_arrays(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, ArrayInfos]:
        """As ``step``, but with no dict for each env."""
        self.step_async(actions)
        idle, infos = self.last_step.ended, self._array_infos(self.last_step)
        step = self._step()
        return unkeyed(step.observation), step.rewards, idle, infos

    def _step(self) -> VectorStep:
        idle, self.last_step = self.last_step.envs, super()._step()
        self._restart_counts(idle)
        return self.last_step

    def _no_step(self) -> VectorStep:
        nowhere = np.zeros(self.num_envs, bool)
        return VectorStep({}, np.zeros(self.num_envs), nowhere, nowhere.nonzero()[0], nowhere.copy(), {}, {})

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        results = super().env_method(method_name, *args, indices=indices, **kwargs)
        if method_name == "action_masks":  # a terminal state may have no legal action, and the agent must choose one
            for position, env in enumerate(self._get_indices(indices)):
                if self.last_step.ended[env] and not self.last_step.timeouts[env]:
                    results[position] = np.ones(np.size(results[position]), bool)
        return results


def _autoreset_mode(env: Any, base: Any) -> AutoresetMode:
    if type(base).__module__.startswith("supersuit."):  # its metadata is that of the game
        return AutoresetMode.SAME_STEP
    # The attribute comes first: ale_py and Gymnasium 1.2 write the mode into metadata that other envs share.
    metadata = getattr(env, "metadata", {})
    own = getattr(base, "autoreset_mode", None) if metadata is getattr(base, "metadata", None) else None
    return AutoresetMode(own or metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _follows_partial_resets(wrapper: VectorWrapper) -> bool:
    """A wrapper with a ``reset`` of its own may take any reset for that of all envs."""
    kind = type(wrapper)
    return kind in _RUNNING_TOTALS or kind.reset in (VectorWrapper.reset, VectorObservationWrapper.reset)


def _check_lockstep(base: Any) -> None:
    """Refuse the pools, of EnvPool and of ale_py, whose steps do not hold one row for each env."""
    if is_pool(base) and not hasattr(base, "observation_space"):
        raise ValueError("This EnvPool pool has dm_env's interface. Make it with envpool.make_gymnasium().")
    config = base.config if is_pool(base) else vars(base) if type(base).__module__.startswith("ale_py.") else {}
    if config.get("batch_size") != config.get("num_envs"):
        raise ValueError(
            f"The pool steps {config['batch_size']} of its {config['num_envs']} envs at a time, but agents step all "
            "envs together. Make it without batch_size."
        )
    if config.get("max_num_players", 1) != 1:
        raise ValueError(f"The pool's envs have up to {config['max_num_players']} players, but agents take only one.")
