"""The memory of a stored Atari step, and whether memory and speed stay flat in a long prioritized run."""

import argparse
import functools
import time

import psutil
import torch as th

from benchmarks.tasks import make_env
from benchmarks.training import DEFAULTS, OURS, build
from benchmarks.turns import measure
from sb3_qext import DoubleDQN


def bytes_per_step(game: str, compressed: bool, n_steps: int = 30_000) -> float:
    """The growth of the process's resident memory over the last two thirds of a random run."""
    env = make_env(f"native:{game}NoFrameskip-v4")
    model = DoubleDQN("CnnPolicy", env, buffer_size=n_steps, learning_starts=n_steps, optimize_memory_usage=compressed)
    model.learn(n_steps // 3)
    before = psutil.Process().memory_info().rss
    model.learn(n_steps - n_steps // 3, reset_num_timesteps=False)
    return (psutil.Process().memory_info().rss - before) / (n_steps - n_steps // 3)


def soak(n_steps: int = 2_000_000, n_parts: int = 10) -> None:
    """Train through a 200,000-step prioritized buffer."""
    settings = DEFAULTS | {"buffer_size": 200_000, "prioritized_replay": True, "n_steps": 3}
    model = build(OURS, "CartPole-v1", settings)
    print("| Steps | Steps per CPU second | Resident MB |\n|---|---|---|")
    for _ in range(n_parts):
        start = time.process_time()
        model.learn(n_steps // n_parts, reset_num_timesteps=False)
        rate, resident = n_steps / n_parts / (time.process_time() - start), psutil.Process().memory_info().rss
        print(f"| {model.num_timesteps:,} | {rate:,.0f} | {resident / 1e6:.1f} |", flush=True)


def main() -> None:
    """Run one measurement, or both."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", nargs="?", choices=["atari", "soak"])
    which = parser.parse_args().which
    th.set_num_threads(1)
    if which != "soak":
        for compressed in (False, True):
            size = measure(functools.partial(bytes_per_step, "MsPacman", compressed))
            print(f"MsPacman, optimize_memory_usage={compressed}: {size:,.0f} bytes a step", flush=True)
    if which != "atari":
        soak()


if __name__ == "__main__":
    main()
