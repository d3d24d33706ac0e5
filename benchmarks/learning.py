"""Trains through the Zoo with the shipped settings, and scores each final model on fresh episodes."""

import argparse
import contextlib
import io
import math
import pathlib
import statistics
import sys
import time

import torch as th
from rl_zoo3 import ALGOS, create_test_env, get_latest_run_id, get_saved_hyperparams
from rl_zoo3.train import train
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.evaluation import Score, evaluate

_N_EVAL_ENVS = 10
_EVAL_SEED = 10_000


def run(algo: str, env_id: str, seed: int, folder: str, options: list[str], n_episodes: int) -> tuple[Score, float]:
    """The score of one run, and the CPU seconds of its training."""
    sys.argv = ["train", "--algo", algo, "--env", env_id, "--seed", str(seed), "-f", folder, *options]
    sys.argv += ["--eval-freq", "-1", "--verbose", "0"]
    start = time.process_time()
    train()
    seconds = time.process_time() - start

    logs = pathlib.Path(folder, algo)
    logs /= f"{env_id}_{get_latest_run_id(str(logs), env_id)}"
    settings, statistics_path = get_saved_hyperparams(str(logs / env_id), test_mode=True)
    env = create_test_env(
        env_id,
        _N_EVAL_ENVS,
        statistics_path,
        _EVAL_SEED,
        should_render=False,
        hyperparams=settings,
        env_kwargs=settings.get("env_kwargs"),
        vec_env_cls=DummyVecEnv,
    )
    # SB3's HerReplayBuffer cannot load without an env.
    return evaluate(ALGOS[algo].load(logs / f"{env_id}.zip", env), env, n_episodes), seconds


def main() -> None:
    """Print one line of a table. Unknown options go to the Zoo."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("algo")
    parser.add_argument("env")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--folder", default="logs")
    arguments, options = parser.parse_known_args()

    th.set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()):
        runs = [
            run(arguments.algo, arguments.env, seed, arguments.folder, options, arguments.episodes)
            for seed in arguments.seeds
        ]
    scores, seconds = zip(*runs, strict=True)
    has_goals = not math.isnan(scores[0].success)
    values, form = ([s.success for s in scores], "{:.0%}") if has_goals else ([s.reward for s in scores], "{:.1f}")
    by_seed = ", ".join(map(form.format, values))
    median = form.format(statistics.median(values))
    print(f"| {arguments.env} | `{arguments.algo}` | {median} | {by_seed} | {statistics.median(seconds):.0f} |")


if __name__ == "__main__":
    main()
