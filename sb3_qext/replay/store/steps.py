"""Raw steps and the episodes that they belong to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_qext.compile import Scalar
from sb3_qext.core.observations import Arrays, Observations
from sb3_qext.replay.store.columns import Column
from sb3_qext.replay.store.episodes import FEW_ENVS, RunningEpisodes
from sb3_qext.replay.store.frames import Layout, SharedFrames, SmallObservations
from sb3_qext.replay.store.pools import FramePool

Fields = dict[str, tuple[tuple[int, ...], Any]]

_CPU = th.device("cpu")
# A copy on a device has room for this many times the frames that the steps so far suggest.
_MIRROR_SLACK = 1.15


class StepStore:
    """
    A ring of rows, each with one step of every env. Step ``(row, env)`` has the slot ``row * n_envs + env``.

    The filled slots are always ``range(len(store))``. The host writes with :meth:`add`. After :meth:`sync`,
    the reading methods are fixed-shape tensor operations, which compile with the update.

    Logged steps fill the first rows. They are never overwritten: at the end of each lap the ring skips them, counts
    them as added again, and truncates the running episodes. So no episode leads into those rows, or out of them.

    :param layouts: The observations, by key
    :param fields: The shape and type of all else that a step holds, by name. ``"endings"`` is a pair of float32
        numbers: whether the episode is done, and whether by a time limit.
    :param frame_bytes: The memory that the frames of large observations may take, over all keys
    """

    def __init__(self, n_rows: int, n_envs: int, layouts: dict[str, Layout], fields: Fields, frame_bytes: int) -> None:
        self.n_rows, self.n_envs, self.capacity = n_rows, n_envs, n_rows * n_envs
        self.layouts = layouts
        #: The number of rows ever added or skipped
        self.n_added = 0
        self.fields = {name: Column((self.capacity, *shape), dtype) for name, (shape, dtype) in fields.items()}
        self.episodes = RunningEpisodes(n_rows, n_envs)
        large = {key: layout.usual_frame_bytes for key, layout in layouts.items() if not layout.is_small}
        self._shared = {
            key: SharedFrames(layouts[key], n_rows, n_envs, frame_bytes * share // sum(large.values()))
            for key, share in large.items()
        }
        self.observations: dict[str, SharedFrames | SmallObservations] = {
            key: self._shared.get(key) or SmallObservations(layout, n_rows, n_envs) for key, layout in layouts.items()
        }
        self._raw_pools = [(f.columns, f.pool) for f in self._shared.values() if isinstance(f.pool, FramePool)]
        #: The columns that a user may have written to since the last sync
        self._lent: set[Column] = set()

        # What add() touches, in the form that is cheapest for it
        self._successors = dict.fromkeys(layouts, b"")
        self._sizes = {key: layout.nbytes for key, layout in layouts.items()}
        self._field_rows = [c.array.reshape(n_rows, n_envs, *c.array.shape[1:]) for c in self.fields.values()]
        self.place(_CPU)

    def __len__(self) -> int:
        return min(self.n_added, self.n_rows) * self.n_envs

    @property
    def n_logged_rows(self) -> int:
        """How many of the first rows are logged."""
        return self.episodes.n_logged_rows

    @property
    def n_logged(self) -> int:
        """How many of the first slots are."""
        return self.episodes.n_logged_rows * self.n_envs

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        steps = sum(column.array[: len(self)].nbytes for column in self._step_columns())
        episodes = self.episodes.last_row.array[: self._n_episodes()].nbytes
        return steps + episodes + sum(frames.pool.nbytes for frames in self._shared.values())

    def add(
        self, observation: dict[str, Any], successor: dict[str, Any], fields: Sequence[np.ndarray], ended: list[int]
    ) -> None:
        """
        Add one step of every env.

        :param fields: In the constructor's order
        :param ended: The envs whose episode ends with this step, in order
        """
        # All keys are checked before any is written, so that a refused step leaves the store as it was.
        n_envs, starting, contents = self.n_envs, self.episodes.starting, []
        for key, layout in self.layouts.items():
            before = np.asarray(observation[key], layout.dtype).tobytes()
            after = np.asarray(successor[key], layout.dtype).tobytes()
            if not len(before) == len(after) == n_envs * self._sizes[key]:
                raise ValueError(
                    f"Observations of shape {(n_envs, *layout.shape)} are needed"
                    + (f" under {key!r}" if key else "")
                    + f", but got {np.shape(observation[key])} and {np.shape(successor[key])}."
                )
            if before != (expected := self._successors[key]) and len(starting) < n_envs:
                starting = _with_jumps(starting, before, expected, n_envs)
            contents.append((key, before, after, expected))

        row = self.n_added % self.n_rows
        if row <= self.episodes.n_logged_rows > 0:
            self.episodes.close((self.n_added - 1) % self.n_rows)
            self.n_added += self.n_logged_rows - row
            row, starting = self.n_logged_rows, list(range(n_envs))
            contents = [(key, before, after, b"") for key, before, after, _ in contents]  # and no frame is shared
        for rows, values in zip(self._field_rows, fields):  # noqa: B905, since strict= costs a tenth of this method
            rows[row] = values
        for key, before, after, expected in contents:
            self.observations[key].add(row, before, after, expected)
            self._successors[key] = after
        self.episodes.add(row, starting, ended)
        self.n_added += 1

    def extend(self, observations: Arrays, successors: Arrays, fields: Sequence[np.ndarray], ends: np.ndarray) -> None:
        """
        Add many rows that :meth:`keep_as_logged` will follow. Every array is ``(rows, envs, ...)``.

        :param fields: In the constructor's order
        :param ends: Whether an episode ends with each step
        """
        slots = slice(len(self), len(self) + ends.size)
        for key, storage in self.observations.items():
            storage.extend(slots, observations[key], successors[key], ends)
        for column, values in zip(self.fields.values(), fields, strict=True):
            column.array[slots] = values.reshape(-1, *column.array.shape[1:])
        self.episodes.extend(self.n_added, ends)
        self.n_added += len(ends)

    def keep_as_logged(self) -> None:
        """Never overwrite the rows that have been added so far."""
        self._mark_running()
        self.cut()
        self.episodes.n_logged_rows = self.n_added

    def copy_frames(self, other: "StepStore") -> None:
        """Begin with all the frames of another store, under the same numbers, so that its rows can be copied."""
        for key, frames in self._shared.items():
            frames.pool.restore(other._shared[key].pool.dump(protocol=5))

    def copy_rows(self, other: "StepStore", rows: np.ndarray) -> np.ndarray:
        """Add these rows of another store, in a ring that has room for them. Return the slots that they had there."""
        slots = self._slots_of(rows)
        if len(rows):
            other._mark_running()
            for ours, theirs in zip(self._step_columns(), other._step_columns(), strict=True):
                ours.array[len(self) : len(self) + slots.size] = theirs.array[slots.ravel()]
            self.episodes.extend(self.n_added, other.episodes.are_last(slots))
            self.n_added += len(rows)
            self._successors = dict.fromkeys(self.layouts, b"")
        return slots.ravel()

    def filled_rows(self) -> np.ndarray:
        """The logged rows, and then the others from the oldest to the newest."""
        rows = np.arange(max(self.n_added - self.n_rows, 0), self.n_added) % self.n_rows
        return np.append(np.arange(self.n_logged_rows), rows[rows >= self.n_logged_rows])

    def cut(self) -> None:
        """End every running episode where it stands, as a truncation."""
        self.episodes.starting = list(range(self.n_envs))

    def truncate_where_marked(self) -> None:
        """Where the newest step of a running episode has been marked as done, make that a truncation."""
        endings = self.fields["endings"].array.reshape(-1, self.n_envs, 2)[(self.n_added - 1) % self.n_rows]
        for env in set(range(self.n_envs)).difference(self.episodes.starting):
            endings[env, 1] = endings[env].max()

    def room(self) -> float:
        """How many more rows are sure to fit in the memory that the frames may take."""
        return min((frames.room() for frames in self._shared.values()), default=np.inf)

    def keep_newest(self, n_rows: int) -> np.ndarray:
        """Become a smaller ring, full with the logged rows and the newest. Return the slots in which those were."""
        self._mark_running()
        rows = self.filled_rows()
        slots = self._slots_of(np.append(rows[: self.n_logged_rows], rows[self.n_logged_rows - n_rows :]))
        ends, slots = self.episodes.are_last(slots), slots.ravel()
        for column in self._step_columns():
            column.array[: len(slots)] = column.array[slots]
        self.n_added = self.n_rows = self.episodes.n_rows = n_rows
        self.capacity = len(slots)
        self.episodes.renumber(np.arange(n_rows), ends)
        for frames in self._shared.values():
            frames.shorten(n_rows)
        self.place(_CPU)
        return slots

    def seek(self, n_added: int) -> None:
        """Take the columns as they are for the result of adding this many rows. No observation may be large."""
        self.n_added, self.episodes.n_logged_rows = n_added, 0
        slots = self._slots_of(rows := self.filled_rows())
        ends = self._are_done(self.capacity)[slots]
        for each in self.observations.values():
            observations, successors = (column.array.reshape(self.capacity, -1) for column in each.columns)
            ends[:-1] |= (successors[slots[:-1]] != observations[slots[1:]]).any(-1)
        self.episodes.renumber(rows, ends)
        self.cut()
        self.place(_CPU)

    def lend(self, column: Column) -> np.ndarray:
        """A column as ``(rows, envs, ...)``, for a user to read and write. :meth:`sync` follows the writes."""
        if self.device != _CPU or column is self.fields["endings"]:
            self._lent.add(column)
        return column.lend()[: self.capacity].reshape(self.n_rows, self.n_envs, *column.array.shape[1:])

    def slots_since(self, n_added: int) -> list[slice]:
        """The slots written since ``self.n_added`` had this value."""
        start = max(n_added, self.n_added - self.n_rows) % self.n_rows * self.n_envs
        stop = start + min(self.n_added - n_added, self.n_rows) * self.n_envs
        spans = [slice(start, min(stop, self.capacity)), slice(0, stop - self.capacity)]
        if n_added and self.n_logged:  # they were only skipped
            spans = [slice(max(span.start, self.n_logged), span.stop) for span in spans]
        return [span for span in spans if span.stop > span.start]

    def mirror_bytes(self) -> int:
        """The memory that :meth:`place` takes on a device."""
        return sum(column.array[:length].nbytes for column, length in self._mirror_lengths().items())

    def place(self, device: th.device) -> None:
        """Serve reads from ``device``. The host's arrays stay the original."""
        self.device = device
        #: Changes whenever a tensor is replaced, which outdates any trace
        self.placement = object()
        self._mark_running()
        for column, length in self._mirror_lengths().items():
            column.place(device, length)
            if column.is_lent:
                self._lent.add(column)
        self._placed_frames = [pool.frames for _, pool in self._raw_pools]
        self._n_filled, self._oldest_row = Scalar(device, th.int64), Scalar(device, th.int64)
        self._share = Scalar(device, th.float64)
        self._share.set(self.n_logged / max(len(self), 1))
        self._mark_synced()

    def sync(self) -> None:
        """Let reads see all that has been added or written. A mirror that the frames have outgrown is given up."""
        if self._n_synced != self.n_added:
            if self._raw_pools and self._frames_have_outgrown():
                self.place(_CPU)
            self.episodes.mark((self.n_added - 1) % self.n_rows)
            if self.device != _CPU:
                for span in self.slots_since(self._n_synced):
                    self._upload(span)
            self._mark_synced()
        if self._lent:
            self._follow_writes()

    def dump(self, protocol: int) -> dict[str, Any]:
        """The filled part, as plain data that shares the store's memory."""
        self.sync()
        n_filled = len(self)
        return {
            "n_added": self.n_added,
            "episode_of_step": self.episodes.of_step.dump(n_filled, protocol),
            "last_row_of_episode": self.episodes.last_row.dump(self._n_episodes(), protocol),
            "n_logged_rows": self.n_logged_rows,
            "starting_envs": list(self.episodes.starting),
            "fields": {name: column.dump(n_filled, protocol) for name, column in self.fields.items()},
            "observations": {
                key: [column.dump(n_filled, protocol) for column in each.columns]
                for key, each in self.observations.items()
            },
            "pools": {key: frames.pool.dump(protocol) for key, frames in self._shared.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Fill a new store with what :meth:`dump` gave. It goes on as the original would have."""
        self.n_added, self.episodes.starting = state["n_added"], state["starting_envs"]
        self.episodes.n_logged_rows = state.get("n_logged_rows", 0)
        self.episodes.of_step.restore(state["episode_of_step"])
        self.episodes.last_row.restore(state["last_row_of_episode"])
        for name, column in self.fields.items():
            column.restore(state["fields"][name])
        for key, frames in self._shared.items():
            frames.pool.restore(state["pools"][key])
        for key, each in self.observations.items():
            for column, chunks in zip(each.columns, state["observations"][key], strict=True):
                column.restore(chunks)
        if self.n_added:
            newest = (self.n_added - 1) % self.n_rows
            self.episodes.resume(newest)
            self._successors = {key: each.resume(newest) for key, each in self.observations.items()}
        self.place(_CPU)

    @property
    def n_filled(self) -> th.Tensor:
        """``len(self)``, as a tensor."""
        return self._n_filled.tensor

    def uniform_slots(self, uniforms: th.Tensor) -> th.Tensor:
        """A filled slot for each float64 number in [0, 1). Logged ones come up as often as :meth:`set_share` says."""
        if not self.n_logged:
            return (uniforms * self.n_filled).long()
        return th.minimum(self.spread(uniforms, self.n_logged, self.n_filled).long(), self.n_filled - 1)

    def set_share(self, share: float) -> None:
        """Say what share of the draws falls on logged steps, until the store is next placed."""
        self._share.set(share)

    def spread(self, uniforms: th.Tensor, logged: th.Tensor | int, total: th.Tensor) -> th.Tensor:
        """From numbers in [0, 1) to numbers up to ``total``, of which the logged steps' share lies below ``logged``."""
        share = self._share.tensor
        return th.where(
            uniforms < share, uniforms / share * logged, logged + (uniforms - share) / (1 - share) * (total - logged)
        )

    def terminated(self, slots: th.Tensor) -> th.Tensor:
        """Whether each step ends its episode, other than by a time limit."""
        done, timeout = self.fields["endings"].tensor[slots].unbind(-1)
        return done > timeout

    def remaining(self, slots: th.Tensor) -> th.Tensor:
        """How many stored steps each episode has from this one on, this one included."""
        last_row = self.episodes.last_row.read(self.episodes.of_step.read(slots))
        return (last_row - slots // self.n_envs) % self.n_rows + 1

    def preceding(self, slots: th.Tensor, limit: int) -> th.Tensor:
        """How many stored steps each episode has before this one, up to ``limit``."""
        back = th.arange(1, limit + 1, device=slots.device)
        episodes = self.episodes.of_step.tensor
        same = episodes[self.later(slots[:, None], -back)] == episodes[slots][:, None]
        older_rows = (slots // self.n_envs - self._oldest_row.tensor) % self.n_rows
        return (same & (back <= older_rows[:, None])).sum(1)

    def later(self, slots: th.Tensor, n_steps: th.Tensor) -> th.Tensor:
        """The slots of the same envs, ``n_steps`` later."""
        return (slots + n_steps * self.n_envs) % self.capacity

    def read(self, slots: th.Tensor, successor: bool = False) -> Observations:
        """The observations of these steps, or their successors."""
        return {key: storage.read(slots, successor) for key, storage in self.observations.items()}

    def _frames_have_outgrown(self) -> bool:
        """Whether a pool has more frames than its tensor, or has moved to a larger array."""
        for (_, pool), placed in zip(self._raw_pools, self._placed_frames):  # noqa: B905, as in add()
            if pool.frames is not placed or len(pool) > placed.n_placed:
                return True
        return False

    def _follow_writes(self) -> None:
        """End an episode wherever a user has written an ending, and bring a mirror up to date."""
        changed = set(self._lent)
        if self.fields["endings"] in changed and self.n_added:
            done, slots = self._are_done(len(self)), self._slots_of(np.array([(self.n_added - 1) % self.n_rows]))
            self.episodes.starting = sorted({*self.episodes.starting, *np.flatnonzero(done[slots]).tolist()})
            if not self.episodes.are_last(np.flatnonzero(done)).all():
                slots = self._slots_of(rows := self.filled_rows())
                self.episodes.renumber(rows, self.episodes.are_last(slots) | done[slots])
                changed |= {self.episodes.of_step, self.episodes.last_row}
        if self.device != _CPU:
            for column in changed:
                column.upload(slice(0, len(self)))
        self._lent = {column for column in self._lent if column.is_lent}

    def _are_done(self, n_slots: int) -> np.ndarray:
        return self.fields["endings"].array[:n_slots].view(np.int64)[:, 0] != 0  # both numbers at once

    def _slots_of(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, None] * self.n_envs + np.arange(self.n_envs)

    def _mark_running(self) -> None:
        if self.n_added:
            self.episodes.mark((self.n_added - 1) % self.n_rows)

    def _mark_synced(self) -> None:
        self._n_synced = n_added = self.n_added
        if n_added < self.n_rows:
            self._n_filled.set(n_added * self.n_envs)
        else:
            self._n_filled.set(self.capacity)
            self._oldest_row.set(n_added % self.n_rows)

    def _n_episodes(self) -> int:
        return int(self.episodes.of_step.array[: len(self)].max(initial=-1)) + 1

    def _upload(self, span: slice) -> None:
        for column in self._step_columns():
            column.upload(span)
        self.episodes.last_row.upload(np.unique(self.episodes.of_step.array[span]))
        for columns, pool in self._raw_pools:
            pool.frames.upload(np.unique([column.array[span] for column in columns]))

    def _step_columns(self) -> list[Column]:
        observations = [column for each in self.observations.values() for column in each.columns]
        return [self.episodes.of_step, *self.fields.values(), *observations]

    def _mirror_lengths(self) -> dict[Column, int]:
        """How much of each column a copy on a device holds."""
        growth = _MIRROR_SLACK * self.capacity / max(len(self), 1)
        frames = {pool.frames: int(growth * len(pool)) for _, pool in self._raw_pools}
        return dict.fromkeys([*self._step_columns(), self.episodes.last_row], self.capacity) | frames


def _with_jumps(starting: list[int], observation: bytes, expected: bytes, n_envs: int) -> list[int]:
    """
    Add the envs that are not where their last step left them, since SB3's agents reset without notice.

    :param starting: The envs that are known to have been reset. If only they differ, the answer is quick.
    """
    size, start = len(expected) // n_envs, 0
    if len(starting) <= FEW_ENVS:
        for env in (*starting, n_envs):  # compare the stretch of bytes before each of them, and after the last
            if observation[start : env * size] != expected[start : env * size]:
                break
            start = (env + 1) * size
        else:
            return starting
    old, new = np.frombuffer(expected, f"V{size}").copy(), np.frombuffer(observation, f"V{size}")
    old.put(starting, new.take(starting))
    return starting if old.tobytes() == observation else sorted({*starting, *np.flatnonzero(old != new).tolist()})
