"""The runner itself, which goes on eagerly whenever compiling fails."""

import contextlib
import dataclasses
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import torch as th

from sb3_qext.compile.cuda_graph import Transfers
from sb3_qext.core.draws import Draws
from sb3_qext.core.signals import StopSignals

if TYPE_CHECKING:
    from sb3_qext.compile.program import Program

Mode = Literal["eager", "compiled", "cuda_graph"]
TensorFunction = Callable[..., Sequence[th.Tensor]]

_LARGE_BLOCK = 30 << 20


class EagerFallbackWarning(UserWarning):
    """Something that should have been compiled runs eagerly. The maths is the same, but its rounding is not."""

    @classmethod
    def issue(cls, reason: object) -> None:
        """Warn, giving the first line of ``reason``."""
        cause = str(reason).strip().partition("\n")[0]
        warnings.warn(f"Running without compilation: {cause}. Pass compile_update=False to silence this.", cls, 2)


@dataclasses.dataclass
class ChangeOver:
    """
    Tells runners when to change to compiled code. Its owner may alter it between their calls.

    :param when: With ``"now"``, a call waits for the code. With ``"later"``, calls stay eager whether or not it is
        there, and another process builds it meanwhile. ``"once built"`` does that only until it is there, so the
        time taken decides how a call is rounded.
    :param verbose: Whether to say what is being compiled
    :param signals: One of these ends a wait for the other process, and that call is eager
    """

    when: Literal["now", "later", "once built"] = "now"
    verbose: bool = False
    signals: StopSignals = dataclasses.field(default_factory=StopSignals)


class Runner:
    """
    Calls ``function(draws, *arguments)``, which returns a tuple of tensors and may write to those it closes over.

    The first call is always eager: it creates lazy state, sizes the random inputs, and fails readably.
    Later calls follow ``mode``, and their arguments must be contiguous, with the same shapes and types.
    The call that changes over is eager too, and the compiled code is used only if it gives that call's result.

    :param function: It must not read a tensor's value on the host. Compiling freezes all else that it reads, and drops
        its effects on Python objects, except that it may set the ``grad`` of parameters.
    :param draws: The source of its random numbers. Arguments are moved to its device.
    :param name: What the user is told is being compiled
    :param for_host: Whether the host reads all results at once. A CUDA graph then brings them there.
    """

    def __init__(
        self,
        function: TensorFunction,
        draws: Draws,
        change_over: ChangeOver | None = None,
        name: str = "a function",
        for_host: bool = False,
    ) -> None:
        self.mode: Mode = "eager"
        self.has_run = False
        #: Whether compiling has failed, after which all calls are eager
        self.failed = False
        self._function = function
        self._draws = draws
        self._change_over, self._name = change_over or ChangeOver(), name
        self._device = None if draws.device.type == "cpu" else draws.device
        self._for_host = for_host
        self._built: Mode = "eager"
        self._program: Program | None = None
        self._compiled: TensorFunction | None = None

    @property
    def is_compiled(self) -> bool:
        """Whether calls go through the compiler's code."""
        return self._compiled is not None

    def is_putting_off(self) -> bool:
        """Whether the function has been traced, and the next call is not yet the one that changes over."""
        return self._program is not None and self._change_over.when != "now" and not self._is_due(self._program)

    def __call__(self, *arguments: th.Tensor) -> Sequence[th.Tensor]:
        given = arguments
        if self._device is not None and not (self._compiled and self.mode == self._built == "cuda_graph"):
            # Only CUDA's copies wait for their source to be read.
            arguments = tuple(each.to(self._device, non_blocking=self._device.type == "cuda") for each in given)
        if not self.has_run:
            # Once glibc has freed so large a block it keeps smaller ones, which saves their page faults in each call.
            th.empty(_LARGE_BLOCK, dtype=th.uint8)
            results = self._eager(*arguments)
            self._draws.fix()
            self.has_run = True
            return results
        self._draws.refill()
        if self.mode != self._built:
            self._built, self._program, self._compiled = self.mode, None, None
            if self.mode != "eager" and not self.failed:
                with _garbage_collected_once():
                    self._trace(arguments, Transfers(tuple(each.is_cpu for each in given), self._for_host))
        if self._program is not None and self._is_due(self._program):
            with _garbage_collected_once():
                return self._change_over_and_call(arguments)
        return (self._compiled or self._eager)(*arguments)

    def _eager(self, *arguments: th.Tensor) -> Sequence[th.Tensor]:
        self._draws.rewind()
        with th.no_grad():
            return self._function(self._draws, *arguments)

    def _trace(self, arguments: Sequence[th.Tensor], transfers: Transfers) -> None:
        try:
            from sb3_qext.compile.program import Program

            self._program = Program(self._eager, arguments, transfers if self.mode == "cuda_graph" else None)
        except Exception as error:  # a name that this torch lacks, or code that does not trace
            self._give_up(error)
            return
        if self._change_over.verbose and not self._program.is_cached:
            print(f"Compiling {self._name}, which later runs will find in the cache")
        if self._change_over.when != "now":
            self._program.build_aside()

    def _is_due(self, program: "Program") -> bool:
        when, signals = self._change_over.when, self._change_over.signals
        if when == "now":
            return program.wait(lambda: signals.received is not None)
        return when == "once built" and program.loads_at_once()

    def _change_over_and_call(self, arguments: Sequence[th.Tensor]) -> Sequence[th.Tensor]:
        program, self._program = self._program, None
        assert program is not None
        try:
            program.try_out(arguments)
        except Exception as error:  # no C++ compiler, or code that does not run
            self._give_up(error)
            return self._eager(*arguments)
        results = self._eager(*arguments)  # an error in this call is the function's own
        try:
            self._compiled = program.checked_against(results)
        except Exception as error:
            self._give_up(error)
        return results

    def _give_up(self, error: Exception) -> None:
        self.failed = True
        EagerFallbackWarning.issue(error)


@contextlib.contextmanager
def _garbage_collected_once() -> Iterator[None]:
    """
    Torch's tracer and compiler leave cycles that refer to the function and its tensors.

    With the collector paused they are all still young at the end, so no collection has to visit torch's own objects.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()
