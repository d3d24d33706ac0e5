"""Run variants on the suite through the sweep, and print their scores: 0 for random play, 1 for the best known."""

import argparse
import itertools
import pathlib
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import yaml

from benchmarks.suite.tasks import HELD_OUT, TASKS, TUNING, env_id
from benchmarks.suite.variants import PEERS, PRESETS, VARIANTS
from sb3_qext.sweep.report.runs import find_runs, read_run

#: For each task, the score of each seed
Scores = dict[str, list[float]]


def sweep(name: str, tasks: list[str], seeds: list[str], folder: pathlib.Path, sweep_options: list[str]) -> None:
    """Do those runs of a variant that its folder does not hold yet."""
    variant, config = VARIANTS[name], folder / "config.yml"
    folder.mkdir(parents=True, exist_ok=True)
    config.write_text(yaml.safe_dump({env_id(task): variant.entry(TASKS[task]) for task in TASKS}))
    common = ["--gym-packages", "benchmarks.suite.tasks", *variant.modules]
    common += ["--eval-freq", "-1", "--n-eval-envs", "10", "--verbose", "0"]
    for episodes, group in itertools.groupby(sorted(tasks, key=_episodes), _episodes):
        command = ["sweep", "--algos", variant.algo, "--envs", *map(env_id, group), "--seeds", *seeds]
        command += ["-f", str(folder), "-conf", str(config), "--final-episodes", str(episodes)]
        subprocess.run([sys.executable, "-m", "sb3_qext", *command, *common, *sweep_options], check=True)


def read_scores(folder: pathlib.Path, tasks: list[str], seeds: list[str]) -> Scores:
    """Those of the runs in a variant's folder."""
    runs = [run for run in map(read_run, find_runs(folder)) if run.seed in seeds]
    return {task: [TASKS[task].score(run.score) for run in runs if run.env == env_id(task)] for task in tasks}


def print_table(scores: dict[str, Scores], tasks: list[str]) -> None:
    """For each task the median score, and the lowest if it is 0.1 below that. For each half, the mean of all scores."""
    print(f"| Task | {' | '.join(f'`{name}`' for name in scores)} |\n" + "|---" * (1 + len(scores)) + "|")
    for title, half in {"tuning tasks": TUNING, "held-out tasks": HELD_OUT}.items():
        if chosen := [task for task in half if task in tasks]:
            for task in chosen:
                print(f"| {task} | {' | '.join(_cell(scores[name][task]) for name in scores)} |")
            means = [_mean([scores[name][task] for task in chosen]) for name in scores]
            print(f"| **Mean of the {title}** | {' | '.join(means)} |")


def plot(scores: dict[str, Scores], tasks: list[str], path: pathlib.Path) -> None:
    """A group of bars for each task."""
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    width = 0.8 / len(scores)
    for number, (name, by_task) in enumerate(scores.items()):
        places = np.arange(len(tasks)) + (number + 0.5) * width - 0.4
        axes.bar(places, [np.median(by_task[task] or np.nan) for task in tasks], width, label=name)
    axes.set_xticks(range(len(tasks)), tasks, rotation=35, ha="right")
    axes.set_yticks([0, 0.5, 1], ["random play", "0.5", "best known"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(scores), frameon=False)
    figure.savefig(path, dpi=130)


def _episodes(task: str) -> int:
    return TASKS[task].episodes


def _mean(by_task: list[list[float]]) -> str:
    return f"**{np.mean([np.mean(scores) for scores in by_task]):.2f}**" if all(by_task) else ""


def _cell(scores: list[float]) -> str:
    if not scores:
        return "not run"
    median, lowest = f"{np.median(scores):.2f}", f"{min(scores):.2f}"
    return median if np.median(scores) - min(scores) < 0.1 else f"{median} ({lowest})"


def main() -> None:
    """Options that are not listed go to the sweep."""
    parser = argparse.ArgumentParser(description=__doc__, epilog=main.__doc__)
    parser.add_argument("variants", nargs="*", default=[*PRESETS, *PEERS], help=f"of {', '.join(VARIANTS)}")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", default=["100", "101", "102", "103", "104"])
    parser.add_argument("--folder", type=pathlib.Path, default="logs/suite")
    parser.add_argument("--plot", type=pathlib.Path, help="also draw the medians into this file")
    parser.add_argument("--no-runs", action="store_true", help="only print what the folder holds")
    args, sweep_options = parser.parse_known_args()
    if unknown := set(args.variants) - VARIANTS.keys():
        parser.error(f"There is no variant {unknown.pop()!r}. Choose from {', '.join(VARIANTS)}.")
    for name in [] if args.no_runs else args.variants:
        sweep(name, args.tasks, args.seeds, args.folder / name, sweep_options)
    scores = {name: read_scores(args.folder / name, args.tasks, args.seeds) for name in args.variants}
    print_table(scores, args.tasks)
    if args.plot:
        plot(scores, args.tasks, args.plot)


if __name__ == "__main__":
    main()
