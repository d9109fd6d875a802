"""Prints the tables of docs/network-benchmarks.md: `python -m benchmarks.networks TABLE`."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.gpt.report import format_table
from benchmarks.networks import catalog
from benchmarks.networks.methods import (
    ADAM,
    METAGRAD_ADAMW,
    METAGRAD_MUON,
    METAGRAD_SOAP,
    METHODS,
    MUON,
)
from benchmarks.networks.scoring import Scorer


class Table(NamedTuple):
    """A comparison of methods with Adam at its best rate.

    Attributes:
        problems: The rows.
        methods: The columns.
        seeds: The seeds of each cell.
        summarize: Reduces the seeds' costs to one.
        scheduled: Whether Adam and the methods follow the problem's schedule.
        unscheduled: The methods that have no schedule in any case.
        step_divisor: The methods get Adam's steps divided by this.
        sweep_adam: Whether to sweep Adam's rate again, or to use the one in the catalog.
    """

    problems: Iterable[str]
    methods: Sequence[str]
    seeds: Sequence[int]
    summarize: Callable[[list[float]], float]
    scheduled: bool = True
    unscheduled: Sequence[str] = ()
    step_divisor: int = 1
    sweep_adam: bool = True


_QUALITY = Table(catalog.SUPERVISED, [METAGRAD_ADAMW], range(3), np.mean, sweep_adam=False)
_SAFETY = Table(
    catalog.SAFETY, [METAGRAD_ADAMW, METAGRAD_SOAP, METAGRAD_MUON], range(6, 12), np.max
)
_STRESS = _SAFETY._replace(problems=catalog.STRESS)
TABLES = {
    "quality": _QUALITY,
    "quality-constant": _QUALITY._replace(scheduled=False),
    "half": _QUALITY._replace(
        methods=[MUON, METAGRAD_SOAP, METAGRAD_MUON],
        unscheduled=[METAGRAD_SOAP, METAGRAD_MUON],
        step_divisor=2,
    ),
    "safety": _SAFETY,
    "safety-constant": _SAFETY._replace(scheduled=False),
    "stress": _STRESS,
    "stress-constant": _STRESS._replace(
        methods=[METAGRAD_ADAMW, METAGRAD_MUON], unscheduled=[METAGRAD_ADAMW, METAGRAD_MUON]
    ),
}


def compute_row(table: Table, name: str) -> tuple[dict[str, str], dict[str, float]]:
    """Returns the cells that describe the problem and Adam's cost, and each method's ratio."""
    reference_scorer = scorer = Scorer(name, table.seeds)
    if table.step_divisor > 1:
        scorer = Scorer(name, table.seeds, table.step_divisor)
    if table.sweep_adam:
        costs, settings = reference_scorer.get_best_costs(ADAM, table.scheduled)
    else:
        costs, settings = reference_scorer.get_recorded_adam_costs(table.scheduled)
    reference, ratios = table.summarize(costs), {}
    for method in table.methods:
        costs, _ = scorer.get_best_costs(
            method, table.scheduled and method not in table.unscheduled
        )
        ratios[method] = table.summarize(costs) / reference
    label = name + " ↑" * int(reference < 0)
    return {"Problem": label, "Adam (rate)": f"{abs(reference):.4g} ({settings.rate:.2g})"}, ratios


def compute_table(table: Table) -> str:
    rows = []
    for name in table.problems:
        rows.append(compute_row(table, name))
        print(*rows[-1], file=sys.stderr)
        jax.clear_caches()
    if set(table.problems) <= catalog.SUPERVISED.keys():
        columns = {method: [ratios[method] for _, ratios in rows] for method in table.methods}
        for label, summarize in ("Geometric mean", statistics.geometric_mean), ("Worst", max):
            summary = {method: summarize(column) for method, column in columns.items()}
            rows.append(({"Problem": f"**{label}**", "Adam (rate)": ""}, summary))
    return format_table(
        [cells | {method: f"{x:.3f}" for method, x in ratios.items()} for cells, ratios in rows]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=TABLES, default="quality")
    parser.add_argument("--problems", nargs="+", choices=catalog.PROBLEMS)
    parser.add_argument("--methods", nargs="*", choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--sweep-adam", action=argparse.BooleanOptionalAction)
    options = vars(parser.parse_args())
    table = TABLES[options.pop("table")]
    table = table._replace(**{name: x for name, x in options.items() if x is not None})
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}\n\n{compute_table(table)}")


if __name__ == "__main__":
    main()
