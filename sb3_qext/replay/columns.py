"""Arrays that the host writes and an update reads."""

import pickle
from typing import Any

import numpy as np
import torch as th

_CHUNK_BYTES = 2**26


class Column:
    """
    A NumPy array with a tensor of the same content: a view on the CPU, and a copy on any other device.

    Its memory is committed only as it is written. Pickling keeps the first ``n_used`` rows and copies nothing.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.array = np.zeros(shape, dtype)
        self.tensor = th.from_numpy(self.array)
        self.n_used = 0

    def place(self, device: th.device) -> None:
        """Keep the tensor on ``device``."""
        self.tensor = th.from_numpy(self.array).to(device)

    def upload(self, rows: np.ndarray) -> None:
        """Bring these rows of a copy up to date."""
        device = self.tensor.device
        values = th.from_numpy(self.array[rows]).to(device, non_blocking=True)
        self.tensor[th.from_numpy(rows).to(device, non_blocking=True)] = values

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        used = self.array[: self.n_used].reshape(-1).view(np.uint8)
        # Protocol 5 writes a PickleBuffer straight to the file, and reads it back as a bytearray.
        wrap = pickle.PickleBuffer if protocol >= 5 else bytearray
        chunks = [wrap(used[start : start + _CHUNK_BYTES].data) for start in range(0, len(used), _CHUNK_BYTES)]
        return Column, (self.array.shape, self.array.dtype.str), {"n_used": self.n_used, "chunks": chunks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.n_used = state["n_used"]
        raw, start = self.array.reshape(-1).view(np.uint8), 0
        for chunk in state["chunks"]:
            raw[start : start + len(chunk)] = np.frombuffer(chunk, np.uint8)
            start += len(chunk)
            chunk.clear()  # the unpickler holds on to it, which would double the peak memory
