"""Where a learner's batches come from. A subclass of :class:`BatchSource` or :class:`StoreSource` changes that."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_qext.compile import Scalar, computed_once, is_tracing
from sb3_qext.core.draws import Draws
from sb3_qext.core.generators import Generators
from sb3_qext.core.normalization import Normalizer, read_statistics
from sb3_qext.core.observations import keyed, subspaces
from sb3_qext.replay.batch import Batch, HostDraws, Request
from sb3_qext.replay.buffer import StepBuffer

_CPU = th.device("cpu")
# The rest of a GPU's free memory is left to the networks.
_GPU_SHARE = 0.6
#: The methods through which SB3 makes a batch. Only ``sample()`` calls them.
SAMPLING_METHODS = frozenset({"sample", "_get_samples", "_normalize_obs", "_normalize_reward", "to_torch"})
# No draw calls these, so a subclass may override them and still be drawn from inside the update.
_WRITING_METHODS = frozenset({"add", "_add", "extend", "reset", "cut", "describe", "set_env", "size"})


class Needs(NamedTuple):
    """
    What a learner wants of every batch.

    :param n_steps: The longest window
    :param priority_alpha: The exponent of the priorities, or ``None`` for uniform replay
    :param sequences: Whether every step of a window is wanted, or only its two ends
    :param rewards: Whether rewards are used. Without them, a goal buffer's ``terminated`` marks only failures.
    :param masks: Whether observations come with their legal actions
    :param greedy_only: Whether a window ends before any action, after its first, that was not its agent's best
    """

    batch_size: int
    n_steps: int = 1
    priority_alpha: float | None = None
    sequences: bool = False
    rewards: bool = True
    masks: bool = False
    greedy_only: bool = False


class BatchSource:
    """
    Makes a learner's batches. A subclass supplies :meth:`draw`.

    A batch is drawn inside the update where that can be traced. Otherwise it is drawn on the host beforehand, and
    its tensors are staged as the update's arguments.

    :param buffer: The model's replay buffer
    :param needs: What every batch must hold
    :param normalizer: The env whose statistics apply to batches, if any
    :param generators: The model's random generators, which also name its device
    """

    #: Whether :meth:`draw` is traced with the update, on the learner's device. It may be switched off before first use.
    in_update = False

    def __init__(self, buffer: Any, needs: Needs, normalizer: VecNormalize | None, generators: Generators) -> None:
        self.buffer, self.needs, self.normalizer, self.generators = buffer, needs, normalizer, generators
        #: The model's discount, as of the last :meth:`refresh`
        self.gamma = 0.0
        self._staged_batch: Batch | None = None
        self._buffer_constants = buffer.constants if isinstance(buffer, StepBuffer) else tuple
        # Whether a GPU draws its own batches depends on its free memory, which must not change a seeded run.
        self._host_draws = None if generators.device.type == "cpu" else self._new_host_draws()

    def refresh(self, gamma: float, beta: float) -> None:
        """
        Take over what may change between calls of ``train()``.

        :param gamma: The model's discount factor
        :param beta: The exponent of the importance weights
        """
        self.gamma = gamma

    def draw(self, draws: Draws, batch_size: int | None = None) -> Batch:
        """
        Make a batch.

        :param draws: Gives random numbers, through ``normal(*shape)`` and ``uniform(*shape)``
        :param batch_size: The number of windows; by default that of ``needs``
        """
        raise NotImplementedError

    def write_priorities(self, slots: th.Tensor, errors: th.Tensor) -> None:
        """
        Record the errors of a batch, if priorities are kept.

        :param slots: The batch's ``slots``
        :param errors: ``(batch,)``, the error of each window
        """

    def constants(self) -> tuple[Any, ...]:
        """Catch up with the buffer, and return all that is taken as constant. If it changes, a new source is made."""
        env = self.normalizer
        settings = None if env is None else (env.norm_obs, env.norm_reward, env.clip_obs, env.clip_reward)
        return settings, self._buffer_constants()

    def draw_now(self, batch_size: int | None = None) -> Batch:
        """A batch on the learner's device, outside the update."""
        if not self.in_update:
            draws = self.generators.draws("host")
        else:
            draws = self.generators.draws("training") if self._host_draws is None else self._new_host_draws()
        return self.draw(draws, batch_size).map(self._on_device)

    def stage(self) -> list[th.Tensor]:
        """Prepare one update, before each of them. Return the tensors of its batch, or none if it draws its own."""
        if not self.in_update:
            if self.generators.device.type == "cuda":  # the update uploads it, from pinned memory
                self._staged_batch = self.draw(self.generators.draws("host")).map(th.Tensor.contiguous)
            else:
                self._staged_batch = self.draw_now()
            return self._staged_batch.flatten()
        if self._host_draws is not None:
            self._host_draws.refill()
        return []

    def batch(self, draws: Draws, staged: Sequence[th.Tensor]) -> Batch:
        """
        Inside the update, its batch.

        :param staged: What :meth:`stage` returned
        """
        if self._staged_batch is not None:
            return self._staged_batch.unflatten(staged)
        if self._host_draws is not None:
            draws = self._host_draws
            draws.rewind()
        batch = self.draw(draws)
        return batch.map(computed_once) if is_tracing(batch.slots) else batch

    def _new_host_draws(self) -> HostDraws:
        return HostDraws(self.generators.draws("host").generator, self.generators.device)

    def _on_device(self, tensor: th.Tensor) -> th.Tensor:
        device = self.generators.device
        if device.type == "mps":  # it has no float64, and its copies do not wait for the source to be read
            return (tensor.float() if tensor.dtype == th.float64 else tensor).to(device).contiguous()
        return tensor.to(device, non_blocking=True).contiguous()


class StoreSource(BatchSource):
    """Draws windows of steps from a :class:`StepBuffer`, with its goals and priorities."""

    buffer: StepBuffer

    @cached_property
    def in_update(self) -> bool:  # type: ignore[override]
        """Whether drawing is made of our own tensor operations alone, and the steps could be put on the device."""
        buffer, device = self.buffer, self.generators.device
        if buffer.needs_host(self.needs.rewards) or overridden_methods(buffer) - _WRITING_METHODS:
            return False
        if device.type == "mps":  # it lacks the float64 with which slots and priorities are drawn
            return False
        buffer.sync()
        unplaced = device.type == "cuda" and buffer.store.device != device
        if unplaced and buffer.mirror_bytes() > _GPU_SHARE * th.cuda.mem_get_info(device)[0]:
            return False
        try:
            self._place(device)
        except th.OutOfMemoryError:  # another process took the memory first
            buffer.place(_CPU)
            return False
        return True

    def refresh(self, gamma: float, beta: float) -> None:
        request = self._request
        self.gamma = self.buffer.gamma = gamma
        self._gamma.set(gamma)
        if request.beta is not None:
            self._beta.set(beta)
        if statistics := read_statistics(self.normalizer):
            request.normalizer.refresh(statistics)

    def draw(self, draws: Draws, batch_size: int | None = None) -> Batch:
        return self.buffer.draw(self._request._replace(batch_size=batch_size or self.needs.batch_size), draws)

    def write_priorities(self, slots: th.Tensor, errors: th.Tensor) -> None:
        if self._request.beta is not None and self.buffer.priorities is not None:
            device = self.buffer.store.device
            self.buffer.priorities.write(slots.to(device), errors.to(device))

    def constants(self) -> tuple[Any, ...]:
        self._request  # noqa: B018, since the first read places the buffer
        return super().constants()

    @cached_property
    def _request(self) -> Request:
        """What each draw asks of the buffer. It is made on first use, when ``in_update`` is settled."""
        buffer, needs = self.buffer, self.needs
        device = self.generators.device if self.in_update else _CPU
        self._place(device)
        buffer.n_steps = 1 if needs.greedy_only else needs.n_steps  # for its own sample()
        self._gamma, self._beta = Scalar(device, th.float64), Scalar(device)
        return Request(
            batch_size=needs.batch_size,
            n_steps=needs.n_steps,
            gamma=self._gamma.tensor,
            normalizer=Normalizer(read_statistics(self.normalizer), device),
            beta=None if needs.priority_alpha is None else self._beta.tensor,
            sequences=needs.sequences,
            rewards=needs.rewards,
            greedy_only=needs.greedy_only,
        )

    def _place(self, device: th.device) -> None:
        if self.needs.priority_alpha is not None:
            self.buffer.prioritize(self.needs.priority_alpha)
        self.buffer.place(device)
        self.buffer.sync()


class ForeignSource(BatchSource):
    """Draws from any ``ReplayBuffer`` through its ``sample()``."""

    def refresh(self, gamma: float, beta: float) -> None:
        self.gamma = gamma
        if isinstance(self.buffer, StepBuffer):
            self.buffer.gamma, self.buffer.n_steps = gamma, self.needs.n_steps

    def draw(self, draws: Draws, batch_size: int | None = None) -> Batch:
        with self.generators.as_numpy_global():
            sample: Any = self.buffer.sample(batch_size or self.needs.batch_size, env=self.normalizer)
        rewards = sample.rewards.float().reshape(-1, 1)
        observations, successors = (
            {
                key: keyed(each)[key].reshape(-1, *space.shape)
                for key, space in subspaces(self.buffer.observation_space).items()
            }
            for each in (sample.observations, sample.next_observations)
        )
        terminated = sample.dones.reshape(-1) > 0
        discounts = getattr(sample, "discounts", None)
        if discounts is None and self.needs.n_steps > 1:
            raise ValueError(
                f"With n_steps={self.needs.n_steps}, {type(self.buffer).__name__}.sample() must return discounts. "
                "Pass on those of super().sample(), as its _replace() does."
            )
        return Batch(
            observations=observations,
            actions=sample.actions.float() if sample.actions.is_floating_point() else sample.actions.long(),
            next_observations=successors,
            rewards=rewards,
            valid=th.ones_like(rewards, dtype=th.bool),
            terminated=terminated,
            powers=rewards.new_tensor([1, self.gamma]),
            discounts=(self.gamma if discounts is None else discounts.float().reshape(-1)) * ~terminated,
            weights=th.ones_like(rewards[:, 0]),
            slots=th.zeros_like(terminated, dtype=th.int64),
            fields={},
        )


def default_source(buffer: ReplayBuffer) -> type[BatchSource]:
    """The source that honours this buffer: a buffer with its own way of sampling is asked through ``sample()``."""
    ours = isinstance(buffer, StepBuffer) and not overridden_methods(buffer) & SAMPLING_METHODS
    return StoreSource if ours else ForeignSource


def overridden_methods(buffer: StepBuffer | type[StepBuffer]) -> set[str]:
    """The methods and properties of our buffer that a user has replaced, in a subclass or on the object."""
    cls = buffer if isinstance(buffer, type) else type(buffer)
    ours = next(base for base in cls.__mro__ if base.__module__.startswith("sb3_qext."))
    theirs = [buffer, *(base for base in cls.__mro__ if base not in ours.__mro__)]
    names = {name for owner in theirs if owner is not ours for name in vars(owner) if not name.startswith("__")}
    return {name for name in names if callable(found := getattr(ours, name, None)) or isinstance(found, property)}
