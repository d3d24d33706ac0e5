"""Times contenders in turns, each in a process of its own on the same cores."""

import contextlib
import multiprocessing
import os
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

#: Does one round of work, and returns how many units that was
Round = Callable[[], float]
#: Sets up and warms up, which is not timed
Contender = Callable[[], Round]


class Row(NamedTuple):
    """
    :param contenders: By label. The first is ours, and ratios are to it.
    :param flops: Counts the floating-point operations in the matrix products of one unit of our work
    """

    name: str
    contenders: dict[str, Contender]
    unit: str = "steps/s"
    threads: int = 1
    flops: Callable[[], float] | None = None


def race(row: Row, n_rounds: int) -> dict[str, list[float]]:
    """The units per second of each contender in each round."""
    with contextlib.ExitStack() as stack:
        workers = {
            label: stack.enter_context(Worker(each, row.threads)).wait() for label, each in row.contenders.items()
        }
        return take_turns(workers, n_rounds)


def take_turns(workers: dict[str, "Worker"], n_rounds: int) -> dict[str, list[float]]:
    """The same, of workers that are ready."""
    rates: dict[str, list[float]] = {label: [] for label in workers}
    for _ in range(n_rounds):
        for label, worker in workers.items():
            units, seconds = worker.run()
            rates[label].append(units / seconds)
    return rates


def measure(function: Callable[[], float], threads: int = 1) -> float:
    """The result of a function, computed in a worker."""
    with Worker(lambda: function, threads) as worker:
        return worker.wait().run()[0]


class Worker:
    """
    A process that sets a contender up, and sleeps between its rounds.

    :param first_core: Where its cores begin, among those that may be used
    """

    def __init__(self, contender: Contender, threads: int, first_core: int = 0) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["sb3_qext", "torch._dynamo"])
        self._pipe, other_end = context.Pipe()
        allowed = sorted(os.sched_getaffinity(0))
        cores = [allowed[(first_core + number) % len(allowed)] for number in range(threads)]
        self._process = context.Process(target=_serve, args=(other_end, cloudpickle.dumps(contender), cores))
        self._process.start()
        other_end.close()

    def wait(self) -> "Worker":
        """Return once the contender is set up."""
        self._receive()
        return self

    def run(self) -> tuple[float, float]:
        """The units and the seconds of one round."""
        self._pipe.send(None)
        return self._receive()

    def _receive(self) -> Any:
        if isinstance(message := self._pipe.recv(), str):
            raise RuntimeError(message)
        return message

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join()


def _serve(pipe: Connection, contender: bytes, cores: list[int]) -> None:
    import torch as th

    from sb3_qext import EagerFallbackWarning

    os.sched_setaffinity(0, cores)  # JAX has no setting for its threads
    os.environ["OMP_NUM_THREADS"] = str(len(cores))
    th.set_num_threads(len(cores))
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", EagerFallbackWarning)
    try:
        one_round = cloudpickle.loads(contender)()
        pipe.send(())
        while True:
            pipe.recv()
            start = time.perf_counter()
            units = one_round()
            if th.cuda.is_initialized():
                th.cuda.synchronize()
            pipe.send((units, time.perf_counter() - start))
    except EOFError:
        pass
    except Exception:
        pipe.send(traceback.format_exc())
