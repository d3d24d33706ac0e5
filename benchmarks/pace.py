"""From a sweep's logs: each agent's scores, when it reaches the final score of the Zoo's DQN, and whether it stays."""

import argparse
import itertools
import pathlib

import numpy as np

from sb3_qext.zoo.report.runs import Run, find_runs, read_run

_BASELINE = "dqn"


def row(runs: list[Run], goal: float) -> list[str]:
    """The cells of one agent on one task."""
    steps = runs[0].evaluations.x
    returns = np.array([run.evaluations.y for run in runs])  # (seeds, evaluations)
    good = np.median(returns, axis=0) >= goal
    reached = "never"
    if len(twice := np.flatnonzero(good[:-1] & good[1:])):  # one evaluation is too few episodes to trust
        step = steps[twice[0]]
        reached = f"{np.median([np.interp(step, *run.clock) for run in runs]):.1f} s, {step / 1000:.0f}k"
    return [
        f"{np.median([run.score for run in runs]):.1f}",
        ", ".join(f"{run.score:.1f}" for run in runs),
        f"{np.median([run.clock.y[-1] for run in runs]):.0f} s",
        reached,
        f"{np.mean(returns[:, len(steps) // 2 :] >= goal):.0%}",
    ]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, nargs="?", default="logs")
    runs = sorted(map(read_run, find_runs(parser.parse_args().folder)), key=lambda r: (r.env, r.algo, int(r.seed)))
    print("| Task | Agent | Median | By seed | Whole run | Reaches DQN's score | Holds it |\n" + "|---" * 7 + "|")
    for (env, algo), group in itertools.groupby(runs, lambda run: (run.env, run.algo)):
        baseline = [run.score for run in runs if (run.env, run.algo) == (env, _BASELINE)]
        if not baseline:
            parser.error(f"there is no run of {_BASELINE} on {env}")
        print(f"| {env} | `{algo}` | {' | '.join(row(list(group), float(np.median(baseline))))} |")


if __name__ == "__main__":
    main()
