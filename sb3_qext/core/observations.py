"""Inside the package an observation is always a dict, so that Dict spaces need no second code path."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

Observations = dict[str, th.Tensor]
Arrays = dict[str, np.ndarray]

#: The key of an observation that is not a Dict
WHOLE = ""
#: Legal actions travel with the observation, so they reach every successor that it reaches
ACTION_MASK = "<action mask>"
#: So does the state of a recurrent policy, when it acts
STATE = "<state>"
#: In its place, a function from a recurrent network to the features of the rows, which have a past
RECALL = "<recall>"

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FEW = 16


def keyed[T](observation: T | dict[str, T]) -> dict[str, T]:
    """From SB3's form to ours."""
    return observation if isinstance(observation, dict) else {WHOLE: observation}


def unkeyed[T](observation: dict[str, T]) -> T | dict[str, T]:
    """From our form to SB3's."""
    if WHOLE in observation:
        return observation[WHOLE]
    return {key: value for key, value in observation.items() if key not in (ACTION_MASK, STATE, RECALL)}


def unkeyed_if_plain[T](observation: dict[str, T]) -> T | dict[str, T]:
    """SB3's form, unless that would lose a recurrent policy's past."""
    return observation if RECALL in observation or STATE in observation else unkeyed(observation)


def subspaces(space: spaces.Space) -> dict[str, Any]:
    """The space of each key."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {WHOLE: space}


def flatten_observation(observation: Any, keys: Collection[str] = ()) -> Any:
    """
    An env's Tuple or nested Dict observation, or a batch of them, as one flat dict. Any other is returned as it is.

    A part's key is its path, so ``({"x": a}, b)`` becomes ``{"0/x": a, "1": b}``.

    :param keys: Keys that are known to hold one array, which is left whole even if it is written as a tuple
    """
    flat = dict(leaves(observation, keys))
    return flat.get(WHOLE, flat)


def leaves(tree: Any, keys: Collection[str] = (), path: str = WHOLE) -> Iterator[tuple[str, Any]]:
    """The path and value of each innermost part of an observation, or of a space."""
    if isinstance(tree, np.ndarray) and tree.dtype == object and isinstance(first := tree.flat[0], Mapping):
        tree = {name: np.array([row[name] for row in tree]) for name in first}  # SubprocVecEnv's batch of inner dicts
    if path in keys or not isinstance(tree, tuple | Mapping | spaces.Tuple):
        yield path, tree
        return
    for name, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from leaves(part, keys, f"{path}/{name}" if path else str(name))


def image_keys(space: spaces.Space) -> list[str]:
    """The keys that hold 8-bit images."""
    return [key for key, subspace in subspaces(space).items() if is_image_space(subspace)]


def to_tensors(observation: Arrays, device: th.device) -> Observations:
    """Contiguous tensors on ``device``, which may share memory with the arrays."""
    tensors = {}
    for key, array in observation.items():
        flags = array.flags
        tensor = th.from_numpy(array if flags.c_contiguous and flags.writeable else array.copy())
        tensors[key] = tensor if device.type == "cpu" else tensor.to(device)
    return tensors


def non_finite(array: np.ndarray) -> np.ndarray:
    """Where a value is NaN, or infinite in the float32 that networks and rewards use."""
    return ~(np.abs(array) <= np.float32(_FLOAT32_MAX))


def all_finite(array: np.ndarray) -> bool:
    """Whether no value is :func:`non_finite`. It runs at each step, so the cheapest screen for the size comes first."""
    if array.size <= _FEW:
        screen = math.hypot(*array.ravel().tolist())
    else:
        screen = float(np.vdot(array, array)) if array.dtype.kind == "f" else 0
    return screen <= _FLOAT32_MAX or not non_finite(array).any()


class Preprocessor:
    """
    What SB3's ``preprocess_obs`` does, with the spaces examined once and a ``start`` other than 0 respected.

    :param normalize_images: Whether to scale 8-bit images to [0, 1]
    :param standardized: The keys that have been scaled already
    """

    def __init__(self, space: spaces.Space, normalize_images: bool, standardized: Collection[str] = ()) -> None:
        self._keys = list(subspaces(space))
        self._scaled = [key for key in image_keys(space) if normalize_images and key not in standardized]
        self._categories: dict[str, list[tuple[int, int]]] = {}
        for key, subspace in subspaces(space).items():
            if isinstance(subspace, spaces.Discrete | spaces.MultiDiscrete):
                counts = subspace.n if isinstance(subspace, spaces.Discrete) else subspace.nvec
                self._categories[key] = list(
                    zip(np.ravel(subspace.start).tolist(), np.ravel(counts).tolist(), strict=True)
                )

    def __call__(self, observation: Observations) -> th.Tensor | Observations:
        return unkeyed({key: self._convert(key, observation[key]) for key in self._keys})

    def _convert(self, key: str, value: th.Tensor) -> th.Tensor:
        if key in self._scaled:
            return value.float() / 255.0
        if key not in self._categories:
            return value.float()
        columns = value.reshape(value.shape[0], -1).long().unbind(1)
        one_hots = [
            th.nn.functional.one_hot(column - start, count)
            for column, (start, count) in zip(columns, self._categories[key], strict=True)
        ]
        return th.cat(one_hots, dim=1).float()
