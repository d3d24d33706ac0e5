"""Numbered places for frames, raw or compressed. Frame 0 is all zeros, and pads short stacks."""

import math
import sys
from typing import Any

import numpy as np
import torch as th
import zstandard

from sb3_qext.replay.columns import Column


class FramePool:
    """
    Raw frames. Freed places are reused first, so no more memory is committed than was ever needed at once.

    :param size: The number of places at first; it grows when they run out
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, size: int) -> None:
        self.frames = Column((size, *shape), dtype)
        self.frames.n_used = 1
        self.free: list[int] = []

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return self.frames.array[: self.frames.n_used].nbytes

    def write(self, frame: np.ndarray) -> int:
        """Store a frame and return its number."""
        frames = self.frames
        if self.free:
            number = self.free.pop()
        else:
            number = frames.n_used
            if number == len(frames.array):
                frames = self._grow()
            frames.n_used += 1
        frames.array[number] = frame
        return number

    def read(self, numbers: th.Tensor) -> th.Tensor:
        """The frames with these numbers."""
        return self.frames.tensor[numbers]

    def _grow(self) -> Column:
        old = self.frames
        self.frames = Column((math.ceil(1.5 * len(old.array)), *old.array.shape[1:]), old.array.dtype)
        self.frames.array[: old.n_used] = old.array
        self.frames.n_used = old.n_used
        return self.frames


class CompressedFramePool:
    """Frames compressed by Zstandard, with a dictionary trained on the first ones. It is read on the host."""

    TRAINING_FRAMES = 2_000
    DICTIONARY_BYTES = 110_000
    LEVEL = 6

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.free: list[int] = []
        self._dictionary: bytes | None = None
        self._make_codecs()
        self._packed = [self._compressor.compress(np.zeros(shape, dtype).tobytes())]

    @property
    def nbytes(self) -> int:
        """The memory in use, with Python's overhead."""
        return sys.getsizeof(self._packed) + sum(map(sys.getsizeof, self._packed)) + len(self._dictionary or b"")

    def write(self, frame: np.ndarray) -> int:
        """Store a frame and return its number."""
        if self._dictionary is None and len(self._packed) >= self.TRAINING_FRAMES:
            self._train()
        packed = self._pack(frame.tobytes())
        if self.free:
            number = self.free.pop()
            self._packed[number] = packed
            return number
        self._packed.append(packed)
        return len(self._packed) - 1

    def read(self, numbers: th.Tensor) -> th.Tensor:
        """The frames with these numbers."""
        unpack, packed = self._decompressor.decompress, self._packed
        wanted = numbers.flatten().tolist()
        frames = {number: unpack(packed[number]) for number in set(wanted)}
        joined = bytearray().join([frames[number] for number in wanted])
        return th.from_numpy(np.frombuffer(joined, self.dtype)).view(*numbers.shape, *self.shape)

    def _pack(self, frame: bytes) -> bytes:
        # The compressor returns its worst-case allocation with the length cut, so the copy frees most of it.
        return bytes(memoryview(self._compressor.compress(frame)))

    def _train(self) -> None:
        frames: list[Any] = [self._decompressor.decompress(packed) for packed in self._packed]
        try:
            self._dictionary = zstandard.train_dictionary(self.DICTIONARY_BYTES, frames, k=200, d=8).as_bytes()
        except zstandard.ZstdError:  # the frames have too little in common
            self._dictionary = b""
        self._make_codecs()
        self._packed = [self._pack(frame) for frame in frames]

    def _make_codecs(self) -> None:
        dictionary = zstandard.ZstdCompressionDict(self._dictionary) if self._dictionary else None
        self._compressor = zstandard.ZstdCompressor(self.LEVEL, dictionary, write_dict_id=False)
        self._decompressor = zstandard.ZstdDecompressor(dictionary)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("compressor")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_codecs()
