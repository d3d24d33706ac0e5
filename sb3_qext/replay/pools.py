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
        self.free: list[int] = []
        self._n_used = 1

    def __len__(self) -> int:
        return self._n_used

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return self.frames.array[: self._n_used].nbytes

    def write(self, frame: bytes) -> int:
        """Store a frame and return its number."""
        if self.free:
            number = self.free.pop()
        else:
            number = self._n_used
            if number == len(self.frames.array):
                self.reserve(math.ceil(1.25 * number))
            self._n_used += 1
        self.frames.raw[number * len(frame) : (number + 1) * len(frame)] = frame
        return number

    def read(self, numbers: th.Tensor) -> th.Tensor:
        """The frames with these numbers."""
        return self.frames.read(numbers)

    def reserve(self, size: int) -> None:
        """Have at least this many places. Growing copies the frames."""
        old = self.frames.array
        if size > len(old):
            self.frames = Column((size, *old.shape[1:]), old.dtype)
            self.frames.array[: self._n_used] = old[: self._n_used]

    def dump(self, protocol: int) -> dict[str, Any]:
        """The content, as plain data."""
        frames = self.frames.dump(self._n_used, protocol)
        return {"frames": frames, "free": self.free, "used": self._n_used, "size": len(self.frames.array)}

    def restore(self, state: dict[str, Any]) -> None:
        """Take over what :meth:`dump` gave."""
        self.reserve(state["size"])
        self.frames.restore(state["frames"])
        self.free, self._n_used = state["free"], state["used"]


class CompressedFramePool:
    """
    Frames compressed by Zstandard, and read on the host.

    The first frames train a dictionary. Where it helps, as under a fixed camera, their median is a background
    that each frame is XORed with, so that only what moves is left.
    """

    TRAINING_FRAMES = 2_000
    TRAINING_BYTES = 2**25
    DICTIONARY_BYTES = 110_000
    LEVEL = 6

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.free: list[int] = []
        zeros = np.zeros(shape, dtype).tobytes()
        self._training_size = min(self.TRAINING_FRAMES, max(self.TRAINING_BYTES // len(zeros), 16))
        self._set_codec(None, zeros)
        self._packed = [self._pack(zeros)]

    def __len__(self) -> int:
        return len(self._packed)

    @property
    def nbytes(self) -> int:
        """The memory in use, with Python's overhead."""
        return sys.getsizeof(self._packed) + sum(map(sys.getsizeof, self._packed)) + len(self._dictionary or b"")

    def write(self, frame: bytes) -> int:
        """Store a frame and return its number."""
        if self._dictionary is None and len(self._packed) >= self._training_size:
            self._train()
        packed = self._pack(frame)
        if self.free:
            number = self.free.pop()
            self._packed[number] = packed
            return number
        self._packed.append(packed)
        return len(self._packed) - 1

    def read(self, numbers: th.Tensor) -> th.Tensor:
        """The frames with these numbers."""
        frames = self._unpack(numbers.flatten().tolist())
        return th.from_numpy(frames.view(self.dtype)).view(*numbers.shape, *self.shape)

    def dump(self, protocol: int) -> dict[str, Any]:
        """The content, as plain data."""
        codec = {"dictionary": self._dictionary, "background": self._background.tobytes()}
        return {"frames": self._packed, "free": self.free} | codec

    def restore(self, state: dict[str, Any]) -> None:
        """Take over what :meth:`dump` gave."""
        self._set_codec(state["dictionary"], state["background"])
        self._packed, self.free = state["frames"], state["free"]

    def _pack(self, frame: Any) -> bytes:
        packed = self._compressor.compress((np.frombuffer(frame, np.uint8) ^ self._background).data)
        # The compressor returns its worst-case allocation with the length cut, so the copy frees most of it.
        return bytes(memoryview(packed))

    def _unpack(self, numbers: list[int]) -> np.ndarray:
        """``(frames, bytes)``."""
        unpacked = {number: self._decompressor.decompress(self._packed[number]) for number in set(numbers)}
        joined = bytearray().join([unpacked[number] for number in numbers])
        frames = np.frombuffer(joined, np.uint8).reshape(len(numbers), len(self._background))
        frames ^= self._background
        return frames

    def _train(self) -> None:
        frames = self._unpack(list(range(len(self))))
        median = np.median(frames[:: len(frames) // 100 + 1], axis=0).astype(np.uint8)
        # The trial uses frames that the dictionary has not seen, like all those to come.
        n_seen = len(frames) * 9 // 10
        trials = []
        for background in (np.zeros_like(median), median):
            samples: list[Any] = [(frame ^ background).tobytes() for frame in frames[:n_seen]]
            try:
                dictionary = zstandard.train_dictionary(self.DICTIONARY_BYTES, samples, k=200, d=8).as_bytes()
            except zstandard.ZstdError:  # the frames have too little in common
                dictionary = b""
            self._set_codec(dictionary, background.tobytes())
            trials.append((sum(len(self._pack(frame)) for frame in frames[n_seen:]), dictionary, background.tobytes()))
        self._set_codec(*min(trials)[1:])
        self._packed = [self._pack(frame) for frame in frames]

    def _set_codec(self, dictionary: bytes | None, background: bytes) -> None:
        self._dictionary, self._background = dictionary, np.frombuffer(background, np.uint8)
        trained = zstandard.ZstdCompressionDict(dictionary) if dictionary else None
        self._compressor = zstandard.ZstdCompressor(self.LEVEL, trained, write_dict_id=False)
        self._decompressor = zstandard.ZstdDecompressor(trained)
