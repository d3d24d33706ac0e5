"""Ctrl-C and SIGTERM take effect between steps, when the model and its buffer are whole."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, ClassVar

_DEFAULT_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class _Stop(BaseException):
    pass


class StopSignals:
    """
    A context for a training loop that calls :meth:`check` wherever it may stop.

    Ctrl-C raises ``KeyboardInterrupt`` there; a second one raises it at once. SIGTERM leaves the context
    quietly, so that the program goes on to save, and any later training ends the process.
    A handler that the program has installed itself is left alone.
    """

    #: Whether this process has been asked to end
    terminated: ClassVar[bool] = False

    def __init__(self) -> None:
        self.received: int | None = None
        self._handled: list[signal.Signals] = []

    def __enter__(self) -> "StopSignals":
        self.exit_if_terminated()
        self.received = None
        self._handled = [number for number in _DEFAULT_HANDLERS if _is_ours_to_handle(number)]
        for number in self._handled:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        for number in self._handled:
            signal.signal(number, _DEFAULT_HANDLERS[number])
        received, self.received, self._handled = self.received, None, []
        # A signal sent to the whole process group also ends the workers of a SubprocVecEnv.
        if received is None or not (error is None or isinstance(error, _Stop | EOFError | ConnectionError)):
            return False
        if received == signal.SIGINT:
            raise KeyboardInterrupt from None
        warnings.warn("Training stopped early on SIGTERM. Save now: further training ends the process.", stacklevel=2)
        return True

    @staticmethod
    def exit_if_terminated() -> None:
        """If the process has been asked to end, end it with the status that a shell gives for SIGTERM."""
        if StopSignals.terminated:
            raise SystemExit(128 + signal.SIGTERM)

    def check(self) -> None:
        """Leave the context if a signal has come."""
        if self.received is not None:
            raise _Stop

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received is not None:
            raise KeyboardInterrupt
        StopSignals.terminated |= number == signal.SIGTERM
        self.received = number


@contextlib.contextmanager
def sigterm_deferred() -> Iterator[None]:
    """A context for saving, in which SIGTERM only sets :attr:`StopSignals.terminated`."""
    handled = _is_ours_to_handle(signal.SIGTERM)
    if handled:
        signal.signal(signal.SIGTERM, StopSignals()._receive)
    try:
        yield
    finally:
        if handled:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_ours_to_handle(number: signal.Signals) -> bool:
    """Only the main thread can set a handler, and one that the program has set is left alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and signal.getsignal(number) == _DEFAULT_HANDLERS[number]
