"""Arrays that the host writes and an update reads."""

import pickle
from typing import Any

import numpy as np
import torch as th

_CHUNK_BYTES = 2**24


class Column:
    """
    A NumPy array with a tensor of the same content: a view on the CPU, and a copy on any other device.

    Its memory is committed only as it is written.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.array = np.zeros(shape, dtype)
        self.tensor = th.from_numpy(self.array)
        #: The array's bytes. Writing a short row here costs a third of what NumPy's assignment does.
        self.raw = self.array.reshape(-1).view(np.uint8).data

    def place(self, device: th.device) -> None:
        """Keep the tensor on ``device``."""
        self.tensor = th.from_numpy(self.array).to(device)

    def upload(self, rows: np.ndarray) -> None:
        """Bring these rows of a copy up to date."""
        device = self.tensor.device
        values = th.from_numpy(self.array[rows]).to(device, non_blocking=True)
        self.tensor[th.from_numpy(rows).to(device, non_blocking=True)] = values

    def read(self, rows: th.Tensor) -> th.Tensor:
        """``tensor[rows]``, copied by the row. Indexing copies by the element, which is slow for frames."""
        if rows.dim() == 1:
            return self.tensor.index_select(0, rows)
        return self.tensor.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def dump(self, n_rows: int, protocol: int) -> list[Any]:
        """The first rows, as pieces that pickle protocol 5 writes with no copy and reads back as bytearrays."""
        used = self.raw[: self.array[:n_rows].nbytes]
        wrap = pickle.PickleBuffer if protocol >= 5 else bytearray
        return [wrap(used[start : start + _CHUNK_BYTES]) for start in range(0, len(used), _CHUNK_BYTES)]

    def restore(self, chunks: list[Any]) -> None:
        """Take over, and empty, the pieces of :meth:`dump`."""
        start = 0
        for chunk in chunks:
            with memoryview(chunk) as content:
                self.raw[start : start + len(content)] = content
                start += len(content)
            if isinstance(chunk, bytearray):
                chunk.clear()  # the unpickler holds on to it, which would double the peak memory
