"""
Fills the cache from another process, while this one goes on.

The builder is a fork, since a new interpreter would spend seconds on imports, and could not be sent every graph. All
that it leaves is files, and nothing relies on it: whatever it fails to build is built by the process that needs it.
"""

import contextlib
import contextvars
import gc
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import NoReturn, TextIO

_POLL_SECONDS = 0.02
# A fork hangs if it needs a lock that another thread held at that moment.
_PATIENCE_SECONDS = 300


def can_build_aside() -> bool:
    """Whether there is a second core, and forking is safe. On macOS it is not, and Windows has no fork."""
    return sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1


class Builder:
    """A process that calls ``build``. It ends, with all that it has started, when this object or this process does."""

    def __init__(self, build: Callable[[], object]) -> None:
        parent = os.getpid()
        # Until the fork has dropped the program's handlers, no signal may reach them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python and JAX warn of any fork beside other threads
                self.pid = os.fork()
            if not self.pid:
                _serve(build, parent)
            self._end = weakref.finalize(self, _end, self.pid, parent)
            with contextlib.suppress(OSError):  # the fork does the same, and either may come first
                os.setpgid(self.pid, self.pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def is_running(self) -> bool:
        """Whether it is still at work."""
        if self._end.alive and not _is_running(self.pid):
            self._end.detach()
        return self._end.alive

    def wait(self, is_interrupted: Callable[[], bool]) -> bool:
        """Wait until it has ended or is interrupted, and return whether it has ended."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.is_running():
            if is_interrupted():
                return False
            if time.monotonic() > deadline:
                self._end()
            time.sleep(_POLL_SECONDS)
        return True


def _is_running(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:  # the program collects its children itself
        return False


def _end(pid: int, parent: int) -> None:
    if os.getpid() == parent and _is_running(pid):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGTERM)  # on this signal the C++ compiler removes its temporary files
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _serve(build: Callable[[], object], parent: int) -> NoReturn:
    """The life of the fork. It never returns to the program, and runs none of its exit handlers or finalisers."""
    try:
        os.setpgid(0, 0)  # so Ctrl-C reaches only the parent, and one signal reaches the C++ compiler too
        gc.freeze()
        _let_go_of_signals()
        null = _let_go_of_files()
        threading.excepthook = lambda _: None  # the parent will meet the same error, and report it
        # The OpenMP workers of this thread are gone, and torch would wait for them. A new thread gets new ones.
        worker = threading.Thread(target=contextvars.copy_context().run, args=(build,))
        with contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):  # a notebook's streams are no files
            worker.start()
            while worker.is_alive():
                if os.getppid() != parent:
                    os.killpg(0, signal.SIGTERM)
                worker.join(_POLL_SECONDS)
    finally:
        os._exit(0)


def _let_go_of_signals() -> None:
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _let_go_of_files() -> TextIO:
    """Point every descriptor at the null device, and return that. The program's pipes and locks must not stay open."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        if number != null:
            os.dup2(null, number, inheritable=number <= 2)
    return os.fdopen(null, "w")
