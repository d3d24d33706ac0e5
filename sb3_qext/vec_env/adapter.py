"""The part of a learner that faces the env."""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from sb3_qext.core.infos import ArrayInfos, Infos
from sb3_qext.core.normalization import observation_moments
from sb3_qext.core.observations import ACTION_MASK, WHOLE, Arrays, all_finite, keyed
from sb3_qext.core.purity import has_replaced_methods, is_library_code
from sb3_qext.vec_env.autoreset import IdleStepVecEnv, from_vector_env, is_supersuit_adapter
from sb3_qext.vec_env.backlog import Backlog, Row
from sb3_qext.vec_env.checks import check_finite, final_observations
from sb3_qext.vec_env.lean import LeanVecEnv
from sb3_qext.vec_env.masks import ActionMasks
from sb3_qext.vec_env.tap import RAW_FINAL, RawTap
from sb3_qext.vec_env.vector import GymVecEnv
from sb3_qext.vec_env.wrappers import check_wrapper_order, frame_stacks, layers, transposed_keys


class EnvAdapter:
    """
    Knows what the wrappers of a VecEnv do, checks what it gives, and turns that into the raw steps to store.

    SB3's wrappers cannot be copied or pickled whole, but an adapter can, with its env. So an owner that is copied
    leaves out its own references to the env, and takes them from the copy's ``env`` and ``normalizer``.

    :param env: A result of :func:`as_vec_env`
    """

    def __init__(self, env: VecEnv) -> None:
        check_wrapper_order(env)
        self.env = env
        self.normalizer = unwrap_vec_normalize(env)
        self._masks = ActionMasks.of(env)
        #: Whether the env has action masks
        self.masked = self._masks is not None
        #: The keys whose images the env makes channel-last, and the agent gets channel-first
        self.transposed = transposed_keys(env)
        #: The depth and axis of each key that is a stack of frames
        self.stacks = frame_stacks(env)
        #: ``{ACTION_MASK: masks}`` for the states that the envs are in, or nothing
        self.legal: Arrays = {}

        *wrappers, innermost = layers(env)
        self._idling = innermost if isinstance(innermost, IdleStepVecEnv) else None
        self._backlog, self._n_resets = Backlog(env.num_envs), 0
        self._gives_arrays = False
        # Each wrapper that holds SuperSuit's VecEnv, with the one of ours that stands in for it during training
        self._stand_ins = [
            (wrapper, from_vector_env(inner, monitor=False))
            for wrapper, inner in itertools.pairwise(wrappers)
            if is_supersuit_adapter(inner)
        ]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """
        Keep what the env's own layers would lose: raw final observations, last masks and SuperSuit's time limits.

        It must span the resets and steps that are read. It puts wrappers between those layers, and takes them out
        again, so that the caller's env is left as it came.
        """
        with contextlib.ExitStack() as until:
            for wrapper, stand_in in self._stand_ins:
                _put_under(wrapper, stand_in, until)
            if self.normalizer is not None and not isinstance(self.normalizer.venv, RawTap):
                _put_under(self.normalizer, RawTap(self.normalizer), until)
            if self._masks is not None:
                self._masks.watch(until)
            yield

    def seed(self, seed: int | None) -> None:
        """Seed the next reset, if the env can be seeded."""
        if seed is not None:
            with contextlib.suppress(AttributeError, NotImplementedError):
                (self._stand_ins[0][1] if self._stand_ins else self.env).seed(seed)

    def start(self, observation: Any) -> None:
        """Check the observation that training starts from, and read its masks."""
        check_finite(keyed(observation), "observation")
        self.legal = {} if self._masks is None else {ACTION_MASK: self._masks.current()}
        is_ours = isinstance(self.env, GymVecEnv | LeanVecEnv) and is_library_code(self.env)
        is_bare = is_ours and not self.masked and not has_replaced_methods(self.env)
        self._gives_arrays = is_bare and self.env.gives_arrays  # type: ignore[attr-defined]

    def stepper(self, needs_dicts: bool) -> Callable[[np.ndarray], tuple[Any, np.ndarray, np.ndarray, Any]]:
        """The env's ``step``. It gives :class:`ArrayInfos`, unless the caller, a wrapper or the masks need dicts."""
        env = self.env
        return env.step_arrays if self._gives_arrays and not needs_dicts else env.step  # type: ignore[attr-defined]

    def read_step(
        self,
        last_observation: Any,
        last_raw: Any,
        new_observation: Any,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Infos | ArrayInfos,
    ) -> tuple[Arrays, Arrays, np.ndarray]:
        """
        The raw observations, successors and rewards of the step that the envs have just made.

        Both kinds of state hold their masks. Where an episode has ended, the successor is its final observation.

        :param last_observation: What the agent acted on
        :param last_raw: The same before normalisation. It is read only under a ``VecNormalize``.
        :param new_observation: This and the rest are what ``env.step`` gave
        :raises BadStepError: If the step must not be learned from
        """
        observation, successor = keyed(last_observation), keyed(new_observation)
        if isinstance(infos, ArrayInfos):
            raw = successor if self._idling else infos.finals  # an idle env's final observation came a step ago
            for key, rows in successor.items():
                if not (all_finite(rows) and all_finite(rewards) and (raw[key] is rows or all_finite(raw[key]))):
                    check_finite(successor, "observation")
                    check_finite(raw, "final observation")
                    check_finite({WHOLE: rewards}, "reward")
            return observation, raw, rewards
        finals = self.final_observations(dones, infos)
        if self.normalizer is not None:
            observation, successor = self._raw(observation, last_raw), self._raw(successor, self.normalizer.old_obs)
            rewards = self.normalizer.old_reward
        check_finite(successor, "observation")
        check_finite({WHOLE: np.asarray(rewards)}, "reward")

        if self._masks is not None:
            for env, final in finals.items():
                final[ACTION_MASK] = self._masks.final(env, infos[env])
            legal = {ACTION_MASK: self._masks.current()}
            observation, successor, self.legal = observation | self.legal, successor | legal, legal
        if finals:
            _warn_of_lost_finals(finals, successor, infos)
            successor = {key: array.copy() for key, array in successor.items()}
            for env, final in finals.items():
                for key, array in successor.items():
                    array[env] = final[key]
        return observation, successor, rewards

    def row_to_store(self, row: Row) -> Row | None:
        """
        What to add to the replay buffer, given the step that :meth:`read_step` has read. That is nearly always the
        step itself. With envs that spend a step on each reset, it is the oldest real step of each, if each has one.
        """
        if self._idling is None:
            return row
        if self._n_resets != self._idling.n_resets:
            self._n_resets = self._idling.n_resets
            self._backlog.cut()
        observation, successor, actions, rewards, idle, infos, greedy = row
        last = self._idling.last_step
        if isinstance(infos, ArrayInfos):
            infos = ArrayInfos(last.timeouts, successor)
        return self._backlog.exchange((observation, successor, actions, rewards, last.ended, infos, greedy), ~idle)

    def final_observations(self, dones: np.ndarray, infos: Infos) -> dict[int, Arrays]:
        """The raw last observation of each episode that the last step has ended, by env."""
        finals = final_observations(dones, infos)
        if self.normalizer is None:
            return finals
        return {env: self._raw(final, infos[env][RAW_FINAL]) for env, final in finals.items()}

    def _raw(self, observation: Arrays, before_normalizer: Any) -> Arrays:
        """Only the normalised keys are taken from before it, since wrappers outside it may have changed others."""
        raw = keyed(before_normalizer)
        return observation | {key: raw[key] for key in observation_moments(self.normalizer)}

    def __getstate__(self) -> dict[str, Any]:
        *wrappers, innermost = layers(self.env)
        parts = [(type(each), vars(each) | {"venv": None, "class_attributes": None}) for each in reversed(wrappers)]
        return {"innermost": innermost, "wrappers": parts, "own": (self.legal, self._backlog, self._n_resets)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        env = state["innermost"]
        for cls, attributes in state["wrappers"]:
            wrapper: VecEnvWrapper = cls.__new__(cls)
            vars(wrapper).update(attributes, venv=env, class_attributes=dict(inspect.getmembers(cls)))
            env = wrapper
        EnvAdapter.__init__(self, env)
        self.legal, self._backlog, self._n_resets = state["own"]


def _put_under(wrapper: VecEnvWrapper, venv: Any, until: contextlib.ExitStack) -> None:
    until.callback(setattr, wrapper, "venv", wrapper.venv)
    wrapper.venv = venv


def _warn_of_lost_finals(finals: dict[int, Arrays], successor: Arrays, infos: Infos) -> None:
    """The VecEnv of EnvPool's examples, which many have copied, writes each reset over the final observation."""
    key = next(iter(successor))
    for env, final in finals.items():
        if infos[env].get("TimeLimit.truncated") and np.may_share_memory(final[key], successor[key][env]):
            warnings.warn(
                "The VecEnv's info['terminal_observation'] is a view of its new observation, so time limits bootstrap "
                "from the start of the next episode. Copy it before the reset, or pass the vector env or the EnvPool "
                "pool itself, with no adapter.",
                stacklevel=2,
            )
