"""SB3's replay buffer interface over the step store."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext.core.arguments import COUNT, FLAG, FRACTION, OrNone, Range
from sb3_qext.core.draws import Draws
from sb3_qext.core.files import FORMAT_VERSION, check_format_version
from sb3_qext.core.infos import ended_envs, timed_out
from sb3_qext.core.normalization import Normalizer
from sb3_qext.core.observations import ACTION_MASK, Arrays, Observations, keyed, subspaces, unkeyed
from sb3_qext.replay import saved_form
from sb3_qext.replay.arrays import USE_SB3S_BUFFER, StoredArray
from sb3_qext.replay.batch import Batch, HostDraws, Request
from sb3_qext.replay.logged import Block, logged_share
from sb3_qext.replay.memory import allowance, check_fits
from sb3_qext.replay.priorities import Priorities
from sb3_qext.replay.store.frames import Layout
from sb3_qext.replay.store.steps import Fields, StepStore

_CPU = th.device("cpu")
_MAX_STEPS = 10**9  # slots and frames are numbered in 32 bits, and a step may bring two frames
# A buffer that has reached the memory it may take keeps this share of its steps.
_KEPT_SHARE = 0.95
_EPISODE_BYTES = 8  # a step's entries in the two rings of episodes
_PRIORITY_BYTES = 9  # a leaf, and its share of the nodes above


class Windows(NamedTuple):
    """The steps of a batch of windows, all ``(batch, n)``. After a window's end, ``valid`` is false."""

    slots: th.Tensor
    valid: th.Tensor
    rewards: th.Tensor
    terminated: th.Tensor
    goals: th.Tensor | None = None


class StepBuffer(ReplayBuffer):
    """
    The default buffer of every agent here, and usable by SB3's own. It allocates when it is first used.

    :param buffer_size: The number of steps kept, over all envs. Those of ``load_dataset()`` come on top.
    :param observation_space: The space of the stored observations
    :param action_space: The space of the stored actions
    :param device: Where batches are put
    :param n_envs: The number of envs that each ``add`` holds a step of
    :param optimize_memory_usage: Whether to compress images, losslessly
    :param handle_timeout_termination: Whether a time limit still bootstraps
    :param n_steps: The longest window of :meth:`sample`. Our agents use their own setting instead.
    :param gamma: The discount of :meth:`sample`, if it needs one. Our agents use their own setting instead.
    :param logged_share: The share of each batch that comes from logged steps, once there are 10,000 online ones.
        ``None`` is a half, and less in proportion for a log of under 10,000 steps.
    """

    logged_share: float | None = None
    _store: StepStore | None = None

    observations: Any = StoredArray()
    next_observations: Any = StoredArray()
    actions: Any = StoredArray()
    rewards: Any = StoredArray()
    dones: Any = StoredArray()
    timeouts: Any = StoredArray()

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
        logged_share: float | None = None,
    ) -> None:
        # The parents' constructors would allocate, and set the attributes that are properties here.
        self.n_envs = COUNT.check("n_envs", n_envs)
        self.buffer_size = max(COUNT.check("buffer_size", buffer_size) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self._derive()
        self.device = get_device(device)
        self.optimize_memory_usage = FLAG.check("optimize_memory_usage", optimize_memory_usage)
        self.handle_timeout_termination = FLAG.check("handle_timeout_termination", handle_timeout_termination)
        self.n_steps = COUNT.check("n_steps", n_steps)
        self.gamma = None if gamma is None else FRACTION.check("gamma", gamma)
        self.logged_share = OrNone(FRACTION).check("logged_share", logged_share)
        #: Which agent saved this buffer, and at which of its steps
        self.saved_by: dict[str, Any] = {}
        #: How many more rows may be added before :meth:`_prepare_add` has to run
        self._sure_rows: float = 0
        self.describe({}, mask_size=0)
        self._generator = th.Generator().manual_seed(int(np.random.randint(2**31)))
        self.reset()

    @property
    def pos(self) -> int:
        """The row that is written next."""
        return 0 if self._store is None else max(self._store.n_added % self.buffer_size, self._store.n_logged_rows)

    @pos.setter
    def pos(self, pos: int) -> None:
        self._seek(Range(0, self.buffer_size, whole=True).check("pos", pos), self.full)

    @property
    def full(self) -> bool:
        """Whether new steps replace old ones."""
        return self._store is not None and self._store.n_added >= self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        self._seek(self.pos, bool(full))

    @property
    def nbytes(self) -> int:
        """The memory that the stored steps take."""
        return 0 if self._store is None else self._store.nbytes

    @property
    def n_logged(self) -> int:
        """The number of steps from ``load_dataset()``. They fill the first rows, and are never replaced."""
        return 0 if self._store is None else self._store.n_logged

    @property
    def store(self) -> StepStore:
        """The stored steps."""
        if self._store is None or not self._store.n_added:
            raise ValueError("The replay buffer is empty. Collect steps with learn(), or call load_dataset().")
        return self._store

    def allocated_store(self) -> StepStore:
        """The store, even if it is still empty, for someone who may write to it."""
        self._sure_rows = 0
        if self._store is None:
            self.check_memory()
            self._store = self._new_store()
        return self._store

    def reset(self) -> None:
        """Forget all steps, the logged ones too."""
        self.buffer_size -= self.n_logged // self.n_envs  # they came on top
        self._store = None
        self.priorities: Priorities | None = None
        self._n_admitted = 0
        self._sure_rows = 0

    def describe(self, stacks: dict[str, tuple[int, int]], mask_size: int) -> None:
        """
        Say more about the observations than their space does, before the first ``add``.

        :param stacks: The depth and axis of each key that is a stack of frames
        :param mask_size: The length of the action mask that comes with each, or 0
        """
        self.layouts = {}
        for key, space in subspaces(self.observation_space).items():
            depth, axis = stacks.get(key, (1, 0))
            if not space.shape or space.shape[axis] % depth:
                depth, axis = 1, 0
            layout = Layout(space.shape, np.dtype(space.dtype), depth, axis)
            self.layouts[key] = layout._replace(compressed=self.optimize_memory_usage and layout.is_compressible)
        if mask_size:
            self.layouts[ACTION_MASK] = Layout((mask_size,), np.dtype(bool))
        if self._store is not None and self._store.layouts != self.layouts:
            self.reset()

    def bytes_when_full(self) -> int:
        """
        The most memory that the buffer takes by the time that it is full.

        Large observations take about half of that in long episodes. The figure falls as such steps arrive.
        """
        n_steps, n_stored, used = self.buffer_size * self.n_envs, self.size() * self.n_envs, self.nbytes
        most = self._bytes_per_step() + sum(layout.most_frame_bytes for layout in self.layouts.values())
        if n_stored >= 100 * self.n_envs:  # stacks that a wrapper edits share no frames
            most = max(most, used // n_stored)
        # A row is written before the oldest is freed, so there is one more in the end.
        extra = self.n_envs * most + sum(layout.fixed_bytes for layout in self.layouts.values())
        limit = allowance(self._expected_bytes()) if self._store is None else self._max_bytes
        return min(
            used + (n_steps - n_stored) * most + extra * (not self.full), max(limit, self._expected_bytes(), used)
        )

    def check_memory(self) -> None:
        """Refuse a buffer that would outgrow the free memory later."""
        n_steps = self.buffer_size * self.n_envs
        compressible = any(each.is_compressible and not each.compressed for each in self.layouts.values())
        remedy = "compress the frames with optimize_memory_usage=True" if compressible else ""
        check_fits(n_steps, self._expected_bytes(), self.nbytes, remedy)
        if n_steps > _MAX_STEPS:
            raise ValueError(f"buffer_size must be at most {_MAX_STEPS:,}, but got {n_steps:,}.")

    def add(
        self,
        obs: np.ndarray | Arrays,
        next_obs: np.ndarray | Arrays,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one step of every env. ``next_obs`` is the final observation where an episode ends."""
        if self._sure_rows < 1:
            self._prepare_add()
        self._sure_rows -= 1
        ended, endings = ended_envs(done), self._no_endings
        if ended:
            endings = endings.copy()
            endings[:, 0] = done = np.asarray(done, bool).ravel()
            if self.handle_timeout_termination:
                endings[:, 1] = timed_out(done, infos)
        fields = [action.reshape(self.n_envs, self.action_dim), reward, endings, self.adding_greedy]
        self._add(keyed(obs), keyed(next_obs), fields, ended, infos)

    @contextlib.contextmanager
    def adding_log(self, n_rows: int) -> Iterator[None]:
        """
        Grow by so many rows, and keep as logged those that are added meanwhile. After an error, all is as it was.

        The steps move to a new store, in which the logged ones come first.
        """
        if self._store is not None and self._store.n_added:
            self.sync()
        before, old = dict(vars(self)), self._store
        rows = np.arange(0) if old is None else old.filled_rows()
        n_logged_rows, n_grown = self.n_logged // self.n_envs, self.buffer_size + n_rows
        try:
            self._store, self.priorities, self._n_admitted, self.buffer_size = None, None, 0, n_grown
            store = self.allocated_store()
            if old is not None:
                store.copy_frames(old)
                store.copy_rows(old, rows[:n_logged_rows])
            yield
            if self.buffer_size < n_grown:
                raise MemoryError
            if store.n_added + max(len(rows) - n_logged_rows, 1) > n_grown:
                raise ValueError(f"{type(self).__name__}.add() has stored more than it was given. Raise buffer_size.")
            store.keep_as_logged()
            if old is not None:
                moved = store.copy_rows(old, rows[n_logged_rows:])
                self._take_over(before, np.append(np.arange(old.n_logged), moved))
            store.place(_CPU)
            self._sure_rows = 0
        except BaseException as error:
            vars(self).update(before)
            if isinstance(error, MemoryError):
                raise ValueError("The logged frames do not fit in the free memory. Load fewer of them.") from None
            raise

    def add_block(self, block: Block) -> None:
        """Inside :meth:`adding_log`, add many rows at once."""
        self.allocated_store().extend(block.observations, block.successors, self._block_fields(block), block.dones)

    def cut(self) -> None:
        """End every running episode where it stands, as a truncation."""
        if self._store is not None:
            self._store.cut()

    def prioritize(self, alpha: float) -> None:
        """Keep priorities with this exponent. Steps that have none yet start equal."""
        if self.priorities is None:
            self.priorities, self._n_admitted = Priorities(self.store.capacity, alpha), 0
            self.priorities.place(self.store.device)
        elif alpha != self.priorities.alpha:
            self.priorities.set_alpha(alpha)

    def mirror_bytes(self) -> int:
        """The memory that :meth:`place` takes on a device, with priorities."""
        return self.store.mirror_bytes() + self.store.capacity * _PRIORITY_BYTES

    def place(self, device: th.device) -> None:
        """Serve :meth:`draw` from ``device``."""
        if self.store.device != device:
            self.store.place(device)
        if self.priorities is not None:
            self.priorities.place(device)

    def sync(self) -> None:
        """Let :meth:`draw` see all that has been added."""
        store = self.store
        store.sync()
        if self.priorities is not None and self._n_admitted != store.n_added:
            if self.priorities.device != store.device:  # the store has given up its mirror
                self.priorities.place(store.device)
            for slots in store.slots_since(self._n_admitted):
                self.priorities.admit(slots)
            self._n_admitted = store.n_added
        if n_logged := store.episodes.n_logged_rows * self.n_envs:
            wanted = OrNone(FRACTION).check("logged_share", self.logged_share)
            store.set_share(logged_share(wanted, n_logged, len(store) - n_logged, store.capacity - n_logged))

    def constants(self) -> tuple[Any, ...]:
        """Sync, and return all that a trace of :meth:`draw` takes as constant, methods set on the object too."""
        if self._store is None or not self._store.n_added:
            return ()
        self.sync()
        own = self.__dict__
        return self._store.placement, self.priorities, own.get("sample"), own.get("draw")

    def needs_host(self, rewards: bool) -> bool:
        """Whether drawing, with or without ``rewards``, takes more than tensor operations."""
        return any(layout.compressed for layout in self.store.layouts.values())

    def draw(self, request: Request, draws: Draws) -> Batch:
        """A batch of windows. They stop at the end of the episode, and at the newest step."""
        store, normalizer = self.store, request.normalizer
        starts, weights = self._starts(request, draws)
        windows = self._windows(starts, request, draws)
        powers = request.gamma.float() ** th.arange(request.n_steps + 1, device=starts.device)
        rewards = normalizer.rewards(windows.rewards)
        if request.n_steps == 1:
            ends, terminated, discounts = starts, windows.terminated[:, 0], powers[1]
        else:
            lengths = windows.valid.sum(1)
            ends, terminated = store.later(starts, lengths - 1), (windows.terminated & windows.valid).any(1)
            rewards, discounts = rewards * windows.valid, powers[lengths]
        first, last = (windows.slots, windows.slots) if request.sequences else (starts, ends)
        return Batch(
            observations=normalizer.observations(self._observe(first, False, windows)),
            actions=store.fields["actions"].read(first),
            next_observations=normalizer.observations(self._observe(last, True, windows)),
            rewards=rewards,
            valid=windows.valid,
            terminated=terminated,
            powers=powers,
            discounts=discounts * ~terminated,
            weights=weights,
            slots=starts,
            preceding=store.preceding(starts, request.n_steps - 1) if request.sequences else None,
            fields={},
        )

    def stored_rewards(self) -> np.ndarray:
        """The rewards by slot, for reading."""
        return self.store.fields["rewards"].array[: len(self.store)]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """
        A batch in SB3's form, without priorities, from a generator that no training of ours uses.

        :param batch_size: The number of samples
        :param env: The ``VecNormalize`` whose statistics apply to them, if any
        """
        self.sync()
        uniforms = th.rand(batch_size, dtype=th.float64, generator=self._generator)
        slots = self.store.uniform_slots(uniforms.to(self.store.device)).cpu().numpy()
        if getattr(self._get_samples, "__func__", None) is not StepBuffer._get_samples:
            return self._get_samples(slots // self.n_envs, env)
        return self._samples_at(slots, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        """As in SB3, a step of a random env from each of these rows."""
        rows = np.asarray(batch_inds, np.int64)
        rows = np.where(rows < 0, rows + self.buffer_size, rows)
        if len(empty := rows[(rows < 0) | (rows >= self.size())]):
            raise IndexError(f"Row {empty[0]} holds no step: the buffer has {self.size()} filled rows.")
        return self._samples_at(rows * self.n_envs + self._random_below(self.n_envs, len(rows)), env)

    def _samples_at(self, slots: np.ndarray, env: VecNormalize | None) -> ReplayBufferSamples | DictReplayBufferSamples:
        """The windows that start at these slots. They pass through SB3's own methods, which a subclass may override."""
        if self.gamma is None and self._needs_gamma():
            raise ValueError(
                f"{type(self).__name__} needs the model's discount, which SB3's agents do not tell it. "
                "Pass it in replay_buffer_kwargs=dict(gamma=...) too."
            )
        self.sync()
        device = self.store.device
        gamma = th.tensor(self.gamma or 0, dtype=th.float64, device=device)
        starts = th.from_numpy(slots).to(device)
        request = Request(len(slots), self.n_steps, gamma, Normalizer(None, device), starts=starts)
        batch: Any = self.draw(request, HostDraws(self._generator, device))
        raw = batch.map(lambda tensor: tensor.cpu().numpy())

        def prepared(arrays: Arrays) -> Any:
            shaped = {key: arrays[key].reshape(len(slots), *shape) for key, shape in keyed(self.obs_shape).items()}
            normalized = keyed(self._normalize_obs(unkeyed(shaped), env))
            return unkeyed({key: self.to_torch(array) for key, array in normalized.items()})

        rewards = self._normalize_reward(raw.rewards, env) * raw.valid * raw.powers[:-1]
        kind: Any = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return kind(
            observations=prepared(raw.observations),
            actions=self.to_torch(raw.actions),
            next_observations=prepared(raw.next_observations),
            dones=self.to_torch(raw.terminated[:, None].astype(np.float32)),
            rewards=self.to_torch(rewards.sum(1, keepdims=True)),
            discounts=self.to_torch(raw.powers[raw.valid.sum(1, keepdims=True)]) if self.n_steps > 1 else None,
        )

    def _random_below(self, bound: int, count: int) -> np.ndarray:
        return (th.rand(count, dtype=th.float64, generator=self._generator) * bound).long().numpy()

    def _needs_gamma(self) -> bool:
        return self.n_steps > 1

    def _fields(self) -> Fields:
        action_type = np.float32 if isinstance(self.action_space, spaces.Box) else np.int64
        return {
            "actions": ((self.action_dim,), action_type),
            "rewards": ((), np.float32),
            "endings": ((2,), np.float32),
            "greedy": ((), np.bool_),
        }

    def _derive(self) -> None:
        self.obs_shape = get_obs_shape(self.observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(self.action_space)
        self._no_endings = np.zeros((self.n_envs, 2), np.float32)
        #: For each env, whether the action that is being added was its agent's best. Only our agents say so.
        self.adding_greedy: np.ndarray | bool = False

    def _bytes_per_step(self) -> int:
        """Apart from shared frames."""
        fields = sum(int(np.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in self._fields().values())
        return sum(each.bytes_per_step for each in self.layouts.values()) + fields + _EPISODE_BYTES + _PRIORITY_BYTES

    def _expected_bytes(self) -> int:
        """What the full buffer takes with long episodes."""
        frames = sum(layout.usual_frame_bytes for layout in self.layouts.values())
        return self.buffer_size * self.n_envs * (self._bytes_per_step() + frames)

    def _new_store(self, held: int = 0) -> StepStore:
        self._max_bytes = allowance(self._expected_bytes(), held)
        frame_bytes = self._max_bytes - self.buffer_size * self.n_envs * self._bytes_per_step()
        return StepStore(self.buffer_size, self.n_envs, self.layouts, self._fields(), frame_bytes)

    def _prepare_add(self) -> None:
        """Make room for a row. Rather than outgrow the memory that it may take, the buffer comes to hold fewer."""
        store, before = self.allocated_store(), self.buffer_size
        if self.optimize_memory_usage:
            # Under this option SB3's learn() marks the last step as done, since its own buffer loses the successor.
            store.truncate_where_marked()
        while store.room() < 1 and (n_online_rows := self.size() - store.n_logged_rows) > 1:
            self._keep_newest(store.n_logged_rows + int(_KEPT_SHARE * n_online_rows))
        self._sure_rows = store.room()
        if self.buffer_size < before:
            warnings.warn(
                f"The replay buffer has filled the {self._max_bytes / 1e9:,.1f} GB that it may take here, since its "
                "episodes are short or its frames compress little. From now on it keeps the newest "
                f"{self.buffer_size * self.n_envs:,} steps, not {before * self.n_envs:,}.",
                stacklevel=3,
            )

    def _keep_newest(self, n_rows: int) -> np.ndarray:
        """Shrink to this many rows, and return the slots in which the kept steps were."""
        self.place(_CPU)
        self.sync()
        slots = self.store.keep_newest(n_rows)
        self.buffer_size = self._n_admitted = n_rows
        if self.priorities is not None:
            state = self.priorities.dump()
            self.priorities = Priorities.restored(len(slots), state | {"leaves": state["leaves"][slots]})
        return slots

    def _take_over(self, before: dict[str, Any], old_slots: np.ndarray) -> np.ndarray:
        """
        Bring along all that belongs to the steps which :meth:`adding_log` has moved, and return their new slots.

        :param before: The attributes as they were
        """
        store, n_logged = self.store, before["_store"].n_logged
        slots = np.append(np.arange(n_logged), np.arange(store.n_logged, len(store)))
        if before["priorities"] is not None:
            state = before["priorities"].dump()
            leaves = np.full(len(store), state["largest"])
            leaves[slots] = state["leaves"][old_slots]
            self.priorities = Priorities.restored(store.capacity, state | {"leaves": leaves})
            self._n_admitted = store.n_added
        return slots

    def _block_fields(self, block: Block) -> list[np.ndarray]:
        endings = np.stack([block.dones, block.timeouts & self.handle_timeout_termination], axis=-1)
        return [block.actions, block.rewards, endings, np.zeros_like(block.dones)]

    def _starts(self, request: Request, draws: Draws) -> tuple[th.Tensor, th.Tensor]:
        """The slots at which the windows of a batch start, and their importance weights."""
        store, priorities = self.store, self.priorities
        if request.starts is not None:
            return request.starts, th.ones_like(request.starts, dtype=th.float32)
        uniforms = draws.uniform(request.batch_size, dtype=th.float64)
        if request.beta is None or priorities is None:
            starts = store.uniform_slots(uniforms)
            return starts, th.ones_like(starts, dtype=th.float32)
        total = priorities.total
        if not (n_logged := store.n_logged):
            starts = priorities.find(uniforms * total, store.n_filled)
            return starts, priorities.weights(starts, request.beta)
        # Priorities choose within each kind of step. The weights correct for that, and not for the kinds' shares.
        logged = priorities.total_before(n_logged)
        starts = priorities.find(store.spread(uniforms, logged, total), store.n_filled)
        usual = th.where(starts < n_logged, logged / n_logged, (total - logged) / (store.n_filled - n_logged))
        return starts, priorities.weights(starts, request.beta, usual)

    def _seek(self, pos: int, full: bool) -> None:
        """Set ``pos`` and ``full``, as programs do to empty SB3's buffer, or once they have written its arrays."""
        if (pos, full) == (self.pos, self.full):
            return
        if self._arrays_hold_everything():
            self.allocated_store().seek(pos + self.buffer_size * full)
            self.priorities = None
        elif (pos, full) == (0, False):
            self.reset()
        else:
            raise ValueError(
                "pos and full cannot be set on a buffer with goals, action masks or observations of over 256 bytes. "
                f"Empty it with reset(). {USE_SB3S_BUFFER}"
            )

    def _arrays_hold_everything(self) -> bool:
        """Whether a user can write whole steps through SB3's arrays."""
        return ACTION_MASK not in self.layouts and all(layout.is_small for layout in self.layouts.values())

    def _add(
        self, observation: Arrays, successor: Arrays, fields: list[Any], ended: list[int], infos: list[dict[str, Any]]
    ) -> None:
        self._store.add(observation, successor, fields, ended)  # type: ignore[union-attr]

    def _windows(self, starts: th.Tensor, request: Request, draws: Draws) -> Windows:
        store = self.store
        rewards = store.fields["rewards"].tensor
        if request.n_steps == 1:
            slots = starts.unsqueeze(1)
            return Windows(slots, th.ones_like(slots, dtype=th.bool), rewards[slots], store.terminated(slots))
        # The batch is the last axis until the end, since compiled loops are vectorised along that one.
        offsets, remaining = th.arange(request.n_steps, device=starts.device)[:, None], store.remaining(starts)
        if request.greedy_only:
            ends_before = ~store.fields["greedy"].tensor[store.later(starts, offsets[1:])]
            remaining = th.minimum(remaining, th.where(ends_before, offsets[1:], request.n_steps).amin(0))
        slots = store.later(starts, th.minimum(offsets, remaining - 1))
        return Windows(slots.T, (offsets < remaining).T, rewards[slots].T, store.terminated(slots).T)

    def _observe(self, slots: th.Tensor, successor: bool, windows: Windows) -> Observations:
        return self.store.read(slots, successor)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The saved form is plain data, so that the classes behind the buffer are no part of the file format.
        state = self.__getstate__() | {"store": None if self._store is None else self._store.dump(protocol)}
        state["checksum"] = saved_form.checksum(
            state["store"]
        )  # SB3's agents write a bare pickle, with no checksum of its own
        # As an argument, the version is checked before any part of a newer file is unpickled.
        return _empty_buffer, (FORMAT_VERSION, type(self)), state

    def __getstate__(self) -> dict[str, Any]:
        return saved_form.settings_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved_form.restore_settings(self, state)
        StepBuffer.reset(self)  # a subclass's would forget the attributes just restored
        saved_form.restore_steps(self, state)


def _empty_buffer(version: int, cls: type[StepBuffer]) -> StepBuffer:
    """Saved buffers name this function, so it must keep its name and its module."""
    check_format_version(version)
    return cls.__new__(cls)
