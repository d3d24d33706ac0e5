"""Raw steps and the episodes that they belong to."""

from typing import Any

import numpy as np
import torch as th

from sb3_qext.common.observations import Arrays, Observations
from sb3_qext.common.runner import Scalar
from sb3_qext.replay.columns import Column
from sb3_qext.replay.frames import Layout, SharedFrames
from sb3_qext.replay.pools import FramePool

_CPU = th.device("cpu")


class StepStore:
    """
    A ring of rows, each with one step of every env. Step ``(row, env)`` has the slot ``row * n_envs + env``.

    The filled slots are always ``range(len(store))``. The host writes with :meth:`add`. After :meth:`sync`,
    the reading methods are fixed-shape tensor operations, which compile with the update.

    :param layouts: The observations, by key
    :param fields: The shape and type of all else that a step holds, by name
    """

    def __init__(
        self, n_rows: int, n_envs: int, layouts: dict[str, Layout], fields: dict[str, tuple[tuple[int, ...], Any]]
    ) -> None:
        self.n_rows, self.n_envs, self.capacity = n_rows, n_envs, n_rows * n_envs
        self.layouts = layouts
        #: The number of rows ever added
        self.n_added = 0
        self.observations = {key: layout.allocate(n_rows, n_envs) for key, layout in layouts.items()}
        self.fields = {name: Column((self.capacity, *shape), dtype) for name, (shape, dtype) in fields.items()}
        # An env has at most n_rows episodes at once, so episodes are numbered in a ring just as steps are.
        self._episode_of_step = Column((self.capacity,), np.int32)
        self._last_row_of_episode = Column((self.capacity,), np.int32)
        self._episodes = np.arange(n_envs) - n_envs
        self._starting: list[int] = []
        self._reset_transients()

    def __len__(self) -> int:
        return min(self.n_added, self.n_rows) * self.n_envs

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        self._mark_used()
        columns = [*self._step_columns(), self._last_row_of_episode]
        return sum(c.array[: c.n_used].nbytes for c in columns) + sum(f.pool.nbytes for f in self._shared())

    def add(self, observation: Arrays, successor: Arrays, fields: Arrays, ended: list[int]) -> None:
        """
        Add one step of every env.

        :param ended: The envs whose episode ends with this step
        """
        starting = self._starting
        for key, expected in self._successors.items():
            if observation[key].tobytes() != expected:
                starting = sorted({*starting, *self._jumped(observation[key], expected)})
        for env in starting:
            self._episodes[env] = (self._episodes[env] + self.n_envs) % self.capacity

        row = self.n_added % self.n_rows
        slots = slice(row * self.n_envs, (row + 1) * self.n_envs)
        for key, storage in self.observations.items():
            storage.add(slots, observation[key], successor[key], starting)
            self._successors[key] = successor[key].tobytes()
        for name, column in self.fields.items():
            column.array[slots] = fields[name]
        self._episode_of_step.array[slots] = self._episodes
        self._last_row_of_episode.array[self._episodes] = row
        self._starting = ended
        self.n_added += 1

    def cut(self) -> None:
        """End every running episode where it stands, as a truncation."""
        self._starting = list(range(self.n_envs))

    def slots_since(self, n_added: int) -> list[slice]:
        """The slots written since ``self.n_added`` had this value."""
        start = max(n_added, self.n_added - self.n_rows) % self.n_rows * self.n_envs
        stop = start + min(self.n_added - n_added, self.n_rows) * self.n_envs
        spans = [slice(start, min(stop, self.capacity)), slice(0, stop - self.capacity)]
        return [span for span in spans if span.stop > span.start]

    def place(self, device: th.device) -> None:
        """Serve reads from ``device``. The host's arrays stay the original."""
        self.device = device
        self._placed = self._columns()
        for column in self._placed:
            column.place(device)
        self._n_filled, self._oldest_row = Scalar(device, th.int64), Scalar(device, th.int64)
        self._n_synced = self.n_added
        #: Changes whenever a tensor is replaced, which outdates any trace
        self.placement = object()

    def sync(self) -> None:
        """Let reads see all that has been added."""
        if self._raw_pools and self._placed != self._columns():  # a pool has grown
            self.place(self.device)
        if self.device.type != "cpu":
            for span in self.slots_since(self._n_synced):
                self._upload(np.arange(span.start, span.stop))
        self._n_synced = self.n_added
        self._n_filled.set(len(self))
        self._oldest_row.set(self.n_added % self.n_rows if self.n_added > self.n_rows else 0)

    @property
    def n_filled(self) -> th.Tensor:
        """``len(self)``, as a tensor."""
        return self._n_filled.tensor

    def uniform_slots(self, uniforms: th.Tensor) -> th.Tensor:
        """A filled slot for each float64 number in [0, 1)."""
        return (uniforms * self.n_filled).long()

    def remaining(self, slots: th.Tensor) -> th.Tensor:
        """How many stored steps each episode has from this one on, this one included."""
        last_row = self._last_row_of_episode.tensor[self._episode_of_step.tensor[slots]]
        return (last_row - slots // self.n_envs) % self.n_rows + 1

    def preceding(self, slots: th.Tensor, limit: int) -> th.Tensor:
        """How many stored steps each episode has before this one, up to ``limit``."""
        back = th.arange(1, limit + 1, device=slots.device)
        episodes = self._episode_of_step.tensor
        same = episodes[self.later(slots[:, None], -back)] == episodes[slots][:, None]
        older_rows = (slots // self.n_envs - self._oldest_row.tensor) % self.n_rows
        return (same & (back <= older_rows[:, None])).sum(1)

    def later(self, slots: th.Tensor, n_steps: th.Tensor) -> th.Tensor:
        """The slots of the same envs, ``n_steps`` later."""
        return (slots + n_steps * self.n_envs) % self.capacity

    def read(self, slots: th.Tensor, successor: bool = False) -> Observations:
        """The observations of these steps, or their successors."""
        return {key: storage.read(slots, successor) for key, storage in self.observations.items()}

    def _jumped(self, observation: np.ndarray, expected: bytes) -> list[int]:
        # SB3's agents reset their env without telling the buffer.
        old, new = (np.frombuffer(raw, np.uint8).reshape(self.n_envs, -1) for raw in (expected, observation.tobytes()))
        return np.flatnonzero((old != new).any(axis=1)).tolist()

    def _upload(self, slots: np.ndarray) -> None:
        for column in self._step_columns():
            column.upload(slots)
        self._last_row_of_episode.upload(np.unique(self._episode_of_step.array[slots]))
        for steps, pool in self._raw_pools:
            pool.frames.upload(np.unique(steps.array[slots]))

    def _shared(self) -> list[SharedFrames]:
        return [storage for storage in self.observations.values() if isinstance(storage, SharedFrames)]

    def _step_columns(self) -> list[Column]:
        return [self._episode_of_step, *self.fields.values(), *(s.steps for s in self.observations.values())]

    def _columns(self) -> list[Column]:
        return [*self._step_columns(), self._last_row_of_episode, *(pool.frames for _, pool in self._raw_pools)]

    def _mark_used(self) -> None:
        for column in self._step_columns():
            column.n_used = len(self)
        self._last_row_of_episode.n_used = int(self._episode_of_step.array[: len(self)].max(initial=-1)) + 1

    def _reset_transients(self) -> None:
        self._successors: dict[str, bytes] = {}
        self._raw_pools = [(f.steps, f.pool) for f in self._shared() if isinstance(f.pool, FramePool)]
        self.cut()
        self.place(_CPU)

    def __getstate__(self) -> dict[str, Any]:
        self._mark_used()
        saved = (
            "n_rows n_envs capacity layouts n_added observations fields _episode_of_step _last_row_of_episode _episodes"
        )
        return {name: getattr(self, name) for name in saved.split()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_transients()
