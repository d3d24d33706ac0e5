"""Runs us and our peers in turns on the same work, and prints a table of medians, their spread and their ratios."""

import argparse
import functools
import importlib.metadata
import re
import statistics

import torch as th

from benchmarks import interfaces, passes, training
from benchmarks.turns import Row, measure, race
from sb3_qext.compile.precision import processor

GROUPS = {
    "dqn": training.dqn_rows,
    "sizes": training.size_rows,
    "agents": training.agent_rows,
    "costs": training.cost_rows,
    "passes": passes.pass_rows,
    "calls": interfaces.call_rows,
    "goals": interfaces.goal_rows,
    "start": interfaces.start_rows,
    "zoo": interfaces.zoo_rows,
}


def describe(rates: list[float], unit: str) -> str:
    """The median, and half the range as a share of it."""
    values = [1 / rate for rate in rates] if unit == "s" else rates
    median = statistics.median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / median:.0%}" if len(values) > 1 else ""
    return f"{median:,.{int(median < 100)}f}{spread}"


def cells(row: Row, rates_by_label: dict[str, list[float]]) -> str:
    """The start of a line of the table: the work, our speed, and that of the others."""
    (_, ours), *others = rates_by_label.items()
    rate = statistics.median(ours)
    peers = [
        f"{label} {describe(rates, row.unit)} (**{rate / statistics.median(rates):.2f}x**)" for label, rates in others
    ]
    return f"| {row.name} | {describe(ours, row.unit)} {row.unit} | {'; '.join(peers)} |"


def report(row: Row, n_rounds: int) -> str:
    """One line of the table."""
    rates = race(row, n_rounds)
    rate = statistics.median(next(iter(rates.values())))
    share = "" if row.flops is None else f"{measure(row.flops) * rate / _peak(row.threads):.0%}"
    return f"{cells(row, rates)} {share} |"


@functools.cache
def _peak(threads: int) -> float:
    return measure(training.peak_flops, threads)


def main() -> None:
    """Run the chosen groups."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--match", default="", help="only the rows whose name matches this regular expression")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")

    device = th.cuda.get_device_name() if th.cuda.is_available() else processor().partition("\n")[0]
    print(device, *(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "stable-baselines3")), sep=", ")
    for group in arguments.groups or GROUPS:
        print(f"\n| {group} | Ours | Others (our speed over theirs) | Matrix products |\n|---|---|---|---|")
        for row in GROUPS[group]():
            if re.search(arguments.match, row.name):
                print(report(row, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
