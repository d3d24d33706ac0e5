"""
How long QTOpt and RLtools' SAC, each with its own defaults, take to reach a return of -200 on Pendulum.

Each run is a process of its own, since RLtools' MKL cannot share one with torch. The first run of each library finds
its compiler's cache empty.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

GOAL, MAX_STEPS, CHECK_INTERVAL, N_EPISODES = -200, 20_000, 500, 10
Act = Callable[[np.ndarray], Any]


def make_env(seed: int) -> gym.Env:
    """With actions in [-1, 1], which RLtools needs."""
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    env.reset(seed=seed)
    return env


class Judge:
    """Scores a policy on fixed episodes, and keeps a clock that stands still meanwhile."""

    def __init__(self, launched: float) -> None:
        self._start = launched
        #: The env steps and the seconds after which the goal was reached
        self.result: tuple[float, float] = (np.inf, np.inf)

    def is_satisfied(self, act: Act, step: int) -> bool:
        """Call it after every step."""
        if step % CHECK_INTERVAL:
            return False
        paused = time.time()
        if np.mean([_play(act, seed) for seed in range(N_EPISODES)]) >= GOAL:
            self.result = step, paused - self._start
            return True
        self._start += time.time() - paused
        return False


def _play(act: Act, seed: int) -> float:
    env, total, truncated = make_env(seed), 0.0, False
    observation, _ = env.reset()
    while not truncated:
        observation, reward, _, truncated, _ = env.step(np.asarray(act(observation), np.float32).clip(-1, 1))
        total += float(reward)
    return total


def train_qtopt(seed: int, judge: Judge) -> None:
    """The run is long enough for ``compile_update="auto"`` to compile."""
    from sb3_qext import QTOpt

    model = QTOpt("MlpPolicy", make_env(seed), seed=seed)

    def act(observation: np.ndarray) -> np.ndarray:
        return model.policy.predict(observation, deterministic=True)[0]

    model.learn(MAX_STEPS + 1_000, lambda *_: not judge.is_satisfied(act, model.num_timesteps))


def train_rltools(seed: int, judge: Judge) -> None:
    """Its own evaluations are turned off."""
    from rltools import SAC

    state = SAC(lambda: make_env(seed), enable_evaluation=False, STEP_LIMIT=MAX_STEPS).State(seed)
    for step in range(1, MAX_STEPS + 1):
        if state.step() or judge.is_satisfied(state.action, step):
            return


LIBRARIES = {"QTOpt": train_qtopt, "RLtools' SAC": train_rltools}


def run(library: str, seed: int, cache: str) -> tuple[float, float]:
    """The steps and the seconds of one run, from the launch of its process."""
    command = [sys.executable, "-m", "benchmarks.pendulum", "--seeds", str(seed), "--run", library, str(time.time())]
    environment = os.environ | {"XDG_CACHE_HOME": cache, "TMPDIR": cache, "OMP_NUM_THREADS": "1"}
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102, 103])
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        judge = Judge(launched=float(args.run[1]))
        LIBRARIES[args.run[0]](args.seeds[0], judge)
        print(json.dumps(judge.result))
        return
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print("| Library | Steps, by seed | First run | Later runs: median (by seed) |\n|---|---|---|---|")
    for library in LIBRARIES:
        with tempfile.TemporaryDirectory() as cache:
            steps, (first, *later) = zip(*(run(library, seed, cache) for seed in args.seeds), strict=True)
        by_seed = ", ".join(f"{seconds:.1f}" for seconds in later)
        cells = library, "; ".join(f"{each:,}" for each in steps), f"{first:.0f} s"
        print(f"| {' | '.join(cells)} | {statistics.median(later or [np.nan]):.1f} s ({by_seed}) |", flush=True)


if __name__ == "__main__":
    main()
