"""The observations of one key, for every stored step. They arrive as the bytes of all envs, one after another."""

import math
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_qext.replay.columns import Column
from sb3_qext.replay.pools import CompressedFramePool, FramePool

# Up to this size, a second copy of an observation is cheap, and the bookkeeping that would save it is not.
_SMALL_BYTES = 256
# Frames up to this size get room for the worst case, one-step episodes. Larger ones get 3% and grow if they must.
_ROOMY_BYTES = 1024
# Growing copies the frames, so the need is forecast while the buffer holds one part in this many.
_FORECAST_PARTS = 16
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
    def is_small(self) -> bool:
        """Whether observation and successor are both kept whole."""
        return self.nbytes <= _SMALL_BYTES

    @property
    def is_compressible(self) -> bool:
        """Whether this is an image or a grid."""
        return len(self.shape) >= 2 and not self.is_small

    @property
    def bytes_per_step(self) -> int:
        """About what a stored step costs."""
        if self.is_small:
            return 2 * self.nbytes
        return self.nbytes // self.depth // (_ASSUMED_COMPRESSION if self.compressed else 1) + 8 * self.depth

    def allocate(self, n_rows: int, n_envs: int) -> "SmallObservations | SharedFrames":
        """Make the storage that suits this layout."""
        return (SmallObservations if self.is_small else SharedFrames)(self, n_rows, n_envs)


class SmallObservations:
    """Keeps each step's observation and its successor."""

    def __init__(self, layout: Layout, n_rows: int, n_envs: int) -> None:
        self.columns = tuple(Column((n_rows * n_envs, *layout.shape), layout.dtype) for _ in range(2))
        self._row_bytes = n_envs * layout.nbytes

    def add(self, row: int, observation: bytes, successor: bytes, expected: bytes) -> None:
        """Write one step of each env."""
        start = row * self._row_bytes
        stop = start + self._row_bytes
        self.columns[0].raw[start:stop] = observation
        self.columns[1].raw[start:stop] = successor

    def read(self, slots: th.Tensor, successor: bool) -> th.Tensor:
        """The observations of these steps, or their successors."""
        return self.columns[successor].read(slots)


class SharedFrames:
    """Keeps each frame once. A step holds the numbers of the frames of its observation and of its successor."""

    def __init__(self, layout: Layout, n_rows: int, n_envs: int) -> None:
        self.layout, self._n_rows = layout, n_rows
        self.columns = tuple(Column((n_rows * n_envs, layout.depth), np.int32) for _ in range(2))
        self._rows = [column.array.reshape(n_rows, n_envs, layout.depth) for column in self.columns]
        self._newest = [[0] * layout.depth for _ in range(n_envs)]
        self._size, self._frame_size = layout.nbytes, layout.nbytes // layout.depth
        self._forecast_row = n_rows // _FORECAST_PARTS
        shape = list(layout.shape)
        shape[layout.axis] //= layout.depth
        slack = 2 if self._frame_size <= _ROOMY_BYTES else 1.03
        size = (math.ceil(slack * n_rows) + 2 * layout.depth) * n_envs + 1
        self.pool = (
            CompressedFramePool(tuple(shape), layout.dtype)
            if layout.compressed
            else FramePool(tuple(shape), layout.dtype, size)
        )

    def add(self, row: int, observation: bytes, successor: bytes, expected: bytes) -> None:
        """
        Write one step of each env, and free the frames that only the overwritten steps used.

        :param expected: The successors of the row before, or nothing
        """
        size, frame_size, newest = self._size, self._frame_size, self._newest
        before, after = self._by_frame(observation), self._by_frame(successor)
        stacks = []
        # Frames are shared only where their bytes are equal, so a wrong depth costs memory and never data.
        for env, stack in enumerate(newest):
            start, stop = env * size, (env + 1) * size
            if observation[start:stop] != expected[start:stop]:
                stack = self._write_stack(before[start:stop])
            if after[start : stop - frame_size] == before[start + frame_size : stop]:
                newest[env] = [*stack[1:], self.pool.write(after[stop - frame_size : stop])]
            else:
                newest[env] = self._write_stack(after[start:stop])
            stacks.append(stack)

        first, second = self._rows
        released = {*first[row].ravel().tolist(), *second[row].ravel().tolist()}
        first[row], second[row] = stacks, newest
        if any(released):
            self.pool.free += sorted(released.difference(first[(row + 1) % self._n_rows].ravel().tolist(), (0,)))
        elif row == self._forecast_row > 0 and isinstance(self.pool, FramePool):
            needed = len(self.pool) * self._n_rows // (row + 1)
            if needed > len(self.pool.frames.array):
                self.pool.reserve(math.ceil(1.1 * needed))

    def read(self, slots: th.Tensor, successor: bool) -> th.Tensor:
        """The observations of these steps, or their successors."""
        frames = self.pool.read(self.columns[successor].read(slots))  # (*slots, depth, *frame)
        if self.layout.axis == -1:
            frames = frames.movedim(slots.dim(), -2)
        return frames.reshape(*slots.shape, *self.layout.shape)

    def _by_frame(self, stacks: bytes) -> bytes:
        """The same stacks, each as one frame after another."""
        layout = self.layout
        if layout.axis == 0 or layout.depth == 1:
            return stacks
        split = np.frombuffer(stacks, layout.dtype).reshape(
            len(self._newest), -1, layout.depth, layout.shape[-1] // layout.depth
        )
        return np.ascontiguousarray(split.swapaxes(1, 2)).tobytes()

    def _write_stack(self, stack: bytes) -> list[int]:
        # A trajectory's first stack is padded with zeros, or with copies of its one real frame.
        numbers, number, previous = [], 0, bytes(self._frame_size)
        for start in range(0, len(stack), self._frame_size):
            if (frame := stack[start : start + self._frame_size]) != previous:
                number, previous = self.pool.write(frame), frame
            numbers.append(number)
        return numbers
