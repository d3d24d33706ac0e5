"""Action masks, by sb3-contrib's convention: the env has ``action_masks()``, true for each legal action."""

import contextlib
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_qext.core.choice_spaces import ChoiceSpace, holds_only_choices
from sb3_qext.vec_env.checks import BadStepError
from sb3_qext.vec_env.wrappers import layers

#: The key of the info that holds the legal actions at a time limit
FINAL_MASK = "final_action_masks"


def has_masks(env: VecEnv) -> bool:
    """Whether ``env`` has action masks. SB3 never asks, so many VecEnvs answer with an error, or say yes to all."""
    with contextlib.suppress(Exception):
        if holds_only_choices(env.action_space) and env.has_attr("action_masks"):
            return not env.has_attr("no_env_has_this") or callable(env.get_attr("action_masks")[0])
    return False


class FinalActionMask(gym.Wrapper):
    """
    Reports the legal actions of the state in which a time limit strikes, which a VecEnv's reset would lose.

    Agents add it themselves, except to envs in other processes.

    :param env: An env with the method ``action_masks()``
    """

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = info | {FINAL_MASK: np.array(self.env.get_wrapper_attr("action_masks")())}
        return observation, reward, terminated, truncated, info


class _LentFinalActionMask(FinalActionMask):
    """The one around a user's env during training. Callbacks still get and set the attributes of what it wraps."""

    def __init__(self, env: gym.Env) -> None:
        vars(self).update(vars(gym.Wrapper(env)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle look for their hooks before there is an env
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)


class ActionMasks:
    """Reads the masks of a VecEnv."""

    def __init__(self, env: VecEnv) -> None:
        self._env = env
        self._choices = ChoiceSpace(env.action_space)
        self._n_actions = self._choices.mask_size
        *_, innermost = layers(env)
        self._single_envs: list[gym.Env] = getattr(innermost, "envs", [])
        if isinstance(innermost, SubprocVecEnv) and not all(innermost.env_is_wrapped(FinalActionMask)):
            raise ValueError(
                "SubprocVecEnv resets an env before its last action mask can be read. Wrap each env in "
                "sb3_qext.FinalActionMask, for instance with make_vec_env(..., wrapper_class=FinalActionMask)."
            )

    @classmethod
    def of(cls, env: VecEnv) -> "ActionMasks | None":
        """A reader, if ``env`` has masks."""
        return cls(env) if has_masks(env) else None

    def watch(self, until: contextlib.ExitStack) -> None:
        """Have the envs of this process report their masks at time limits, until the stack is closed."""
        for index, env in enumerate(self._single_envs):
            has_its_own = isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks")
            if has_its_own and not is_wrapped(env, FinalActionMask):
                self._single_envs[index] = _LentFinalActionMask(env)
                until.callback(self._single_envs.__setitem__, index, env)

    def current(self) -> np.ndarray:
        """``(envs, actions)``, for the states that the envs are in."""
        given = self._env.env_method("action_masks")
        if len(given) > 1:
            with contextlib.suppress(ValueError):  # the loop below names the env whose mask has the wrong size
                masks = np.array(given, bool).reshape(len(given), self._n_actions)
                if not self._choices.lacks_legal_action(masks).any():
                    return masks
        return np.array([self._checked(env, mask) for env, mask in enumerate(given)])

    def final(self, env: int, info: dict[str, Any]) -> np.ndarray:
        """For the state in which an episode has ended. After a termination it is never used."""
        if not info.get("TimeLimit.truncated"):
            return np.ones(self._n_actions, bool)
        if FINAL_MASK not in info:
            raise BadStepError(
                env,
                f"a time limit with no legal actions under info[{FINAL_MASK!r}]. sb3_qext.FinalActionMask reports "
                "them, if it is the env's outermost wrapper. This was",
            )
        return self._checked(env, info[FINAL_MASK])

    def _checked(self, env: int, given: Any) -> np.ndarray:
        mask = np.asarray(given, bool).ravel()
        if len(mask) != self._n_actions:
            raise BadStepError(env, f"an action mask with {len(mask)} entries for {self._n_actions} actions")
        is_single = len(self._choices.sizes) == 1
        if not np.count_nonzero(mask) if is_single else self._choices.lacks_legal_action(mask):
            raise BadStepError(env, "a running state with no legal action")
        return mask
