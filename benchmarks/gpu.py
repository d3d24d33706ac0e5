"""Runs the GPU tests and the GPU benchmark, and prints a report that you could send us."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import time

import torch as th

from benchmarks.speed import cells
from benchmarks.training import ATARI, CARTPOLE_ZOO, CONTINUOUS, DEFAULTS, DQN, OURS, PONG, SAC, learner, row
from benchmarks.turns import Row, Worker, take_turns

_PACKAGES = ("sb3-qext", "torch", "triton", "stable-baselines3", "gymnasium")


def rows() -> list[Row]:
    """SBX takes part if it is installed. It uses the GPU only if JAX has its CUDA plugin."""

    def peers(classes: dict[str, str]) -> dict:
        return {label: path for label, path in classes.items() if importlib.util.find_spec(path.partition(".")[0])}

    eager = {"ours, eager": learner(OURS, "CartPole-v1", CARTPOLE_ZOO | {"compile_update": False}, 2_048)}
    native = {"ours, native env": learner(OURS, f"native:{PONG}", ATARI, 1_000)}
    return [
        row("CartPole, DQN's defaults", "CartPole-v1", DEFAULTS, 2_000, peers(DQN)),
        row("CartPole, the Zoo's DQN config", "CartPole-v1", CARTPOLE_ZOO, 2_048, peers(DQN) | eager),
        row("Pong, batch 32, update every 4", PONG, ATARI, 1_000, {"SB3": DQN["SB3"]} | native),
        row("QTOpt, Pendulum, 256x256, batch 256", "Pendulum-v1", CONTINUOUS, 300, peers(SAC), "sb3_qext.QTOpt"),
    ]


def run_tests() -> bool:
    """Print the failures and the counts, and return whether all have passed."""
    processes = min(len(os.sched_getaffinity(0)), 16)
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=line", "-n", str(processes)]
    return subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) == 0


def run_benchmark(n_rounds: int) -> None:
    """All contenders set up at once, since compiling takes longer than the rounds. Then one runs at a time."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or one process of SBX takes most of the GPU's memory
    print("\n| Work | Ours | Others (our speed over theirs) |\n|---|---|---|")
    with contextlib.ExitStack() as stack:
        cores = iter(range(sys.maxsize))
        teams = [
            (each, {label: stack.enter_context(Worker(one, 1, next(cores))) for label, one in each.contenders.items()})
            for each in rows()
        ]
        for each, workers in teams:
            for label, worker in list(workers.items()):
                try:
                    worker.wait()
                except RuntimeError as error:  # the other rows are still worth reporting
                    print(f"{each.name}, {label}, has failed: {error}", flush=True)
                    del workers[label]
        for each, workers in teams:
            if "ours" in workers:
                print(cells(each, take_turns(workers, n_rounds)), flush=True)


def main() -> None:
    """Fail if a test does."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, start = parser.parse_args(), time.monotonic()
    if not th.cuda.is_available():
        parser.error(f"torch {th.__version__} finds no CUDA device")
    print(f"{th.cuda.get_device_name()}, CUDA {th.version.cuda}, {len(os.sched_getaffinity(0))} cores")
    print(f"Python {platform.python_version()}", *(f"{n} {importlib.metadata.version(n)}" for n in _PACKAGES), sep=", ")
    sys.stdout.flush()
    have_passed = arguments.only == "benchmark" or run_tests()
    if arguments.only != "tests":
        run_benchmark(arguments.rounds)
    print(f"\nThis took {time.monotonic() - start:.0f} s.")
    sys.exit(not have_passed)


if __name__ == "__main__":
    main()
