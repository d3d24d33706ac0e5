"""The observations of one key, for every stored step."""

import math
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_qext.replay.columns import Column
from sb3_qext.replay.pools import CompressedFramePool, FramePool

# Up to this size, a second copy of an observation costs less than the bookkeeping that would save it.
_SMALL_BYTES = 64
# Frames up to this size get room for the worst case, one-step episodes. Larger ones get 3% and grow if they must.
_ROOMY_BYTES = 1024
_ASSUMED_COMPRESSION = 10


class Layout(NamedTuple):
    """
    How one key's observations look.

    :param depth: The number of stacked frames
    :param axis: The axis along which they are joined: 0 or -1
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    depth: int = 1
    axis: int = 0
    compressed: bool = False

    @property
    def nbytes(self) -> int:
        """The size of a whole observation."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def bytes_per_step(self) -> int:
        """About what a stored step costs."""
        if self.nbytes <= _SMALL_BYTES:
            return 2 * self.nbytes
        return self.nbytes // self.depth // (_ASSUMED_COMPRESSION if self.compressed else 1) + 8 * self.depth

    def allocate(self, n_rows: int, n_envs: int) -> "SmallObservations | SharedFrames":
        """Make the storage that suits this layout."""
        return (SmallObservations if self.nbytes <= _SMALL_BYTES else SharedFrames)(self, n_rows, n_envs)


class SmallObservations:
    """Keeps each step's observation and successor side by side."""

    def __init__(self, layout: Layout, n_rows: int, n_envs: int) -> None:
        self.steps = Column((n_rows * n_envs, 2, *layout.shape), layout.dtype)

    def add(self, slots: slice, observation: np.ndarray, successor: np.ndarray, starting: list[int]) -> None:
        """Write one step of each env."""
        self.steps.array[slots, 0] = observation
        self.steps.array[slots, 1] = successor

    def read(self, slots: th.Tensor, successor: bool) -> th.Tensor:
        """The observations of these steps, or their successors."""
        return self.steps.tensor[slots, int(successor)]


class SharedFrames:
    """Keeps each frame once. A step holds the numbers of the frames of its observation and of its successor."""

    def __init__(self, layout: Layout, n_rows: int, n_envs: int) -> None:
        self.layout = layout
        self.steps = Column((n_rows * n_envs, 2, layout.depth), np.int32)
        self._newest = [[0] * layout.depth for _ in range(n_envs)]
        shape = list(layout.shape)
        shape[layout.axis] //= layout.depth
        self._frame_shape = tuple(shape)
        slack = 2 if layout.nbytes // layout.depth <= _ROOMY_BYTES else 1.03
        size = (math.ceil(slack * n_rows) + 2 * layout.depth) * n_envs + 1
        self.pool = (
            CompressedFramePool(self._frame_shape, layout.dtype)
            if layout.compressed
            else FramePool(self._frame_shape, layout.dtype, size)
        )

    def add(self, slots: slice, observation: np.ndarray, successor: np.ndarray, starting: list[int]) -> None:
        """
        Write one step of each env, and free the frames that only the overwritten steps used.

        :param starting: The envs whose observation is not the successor of their last step
        """
        steps, n_envs = self.steps.array, len(self._newest)
        before, after = self._split(observation), self._split(successor)
        numbers = []
        for env, stack in enumerate(self._newest):
            if env in starting:
                stack = self._write_stack(before[env])
            # A wrong depth, or a wrapper that edits the stack, costs memory here and never data.
            if self.layout.depth == 1 or after[env, :-1].tobytes() == before[env, 1:].tobytes():
                self._newest[env] = [*stack[1:], self.pool.write(after[env, -1])]
            else:
                self._newest[env] = self._write_stack(after[env])
            numbers.append((stack, self._newest[env]))

        overwritten = steps[slots].tolist()
        steps[slots] = numbers
        following = slots.stop % len(steps)
        for (old, old_successor), kept in zip(
            overwritten, steps[following : following + n_envs, 0].tolist(), strict=True
        ):
            self.pool.free += {*old, *old_successor}.difference(kept, (0,))

    def read(self, slots: th.Tensor, successor: bool) -> th.Tensor:
        """The observations of these steps, or their successors."""
        frames = self.pool.read(self.steps.tensor[slots, int(successor)].long())  # (*slots, depth, *frame)
        if self.layout.axis == -1:
            frames = frames.movedim(slots.dim(), -2)
        return frames.reshape(*slots.shape, *self.layout.shape)

    def _split(self, stacks: np.ndarray) -> np.ndarray:
        """From ``(envs, *observation)`` to ``(envs, depth, *frame)``."""
        if self.layout.axis == 0:
            return stacks.reshape(len(stacks), self.layout.depth, *self._frame_shape)
        return np.moveaxis(stacks.reshape(*stacks.shape[:-1], self.layout.depth, -1), -2, 1)

    def _write_stack(self, frames: np.ndarray) -> list[int]:
        # A trajectory's first stack is padded with zeros, or with copies of its one real frame.
        numbers, number, previous = [], 0, bytes(frames[0].nbytes)
        for frame in frames:
            if (content := frame.tobytes()) != previous:
                number, previous = self.pool.write(frame), content
            numbers.append(number)
        return numbers
