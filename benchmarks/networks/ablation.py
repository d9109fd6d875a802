"""Halves and doubles each constant of the tuner: `python -m benchmarks.networks.ablation`."""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.gpt.report import format_table
from benchmarks.networks import catalog
from benchmarks.networks.methods import METAGRAD_ADAMW, METAGRAD_MUON, METAGRAD_SOAP
from benchmarks.networks.scoring import Scorer, Settings
from metagrad_optax.algorithms import soap
from metagrad_optax.algorithms.lr_tuner import (
    averaging,
    rates,
    scalar_learner,
    slope_statistics,
    step,
    transformation,
    weight_scale,
)
from metagrad_optax.algorithms.muon import factory as muon

# For each method, the modules whose constants are varied.
MODULES = {
    METAGRAD_ADAMW: [rates, scalar_learner, slope_statistics, averaging, weight_scale],
    METAGRAD_SOAP: [soap],
    METAGRAD_MUON: [muon],
}
PROBLEMS = ["convnet", "transfer", "deep_mlp", "residual_mlp"]
PROBLEMS += ["physics", "private_sgd", "late_norm_cap", "gan"]


def list_constants(modules: Sequence[Any]) -> dict[str, float]:
    """Returns the modules' floating-point constants by name."""
    items = (item for module in modules for item in vars(module).items())
    return {name: value for name, value in items if name.isupper() and isinstance(value, float)}


@contextlib.contextmanager
def patch_constants(modules: Sequence[Any], values: dict[str, Any]) -> Iterator[None]:
    """Sets constants to traced values, so that one compilation serves every variant."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(
                mock.patch.dict(vars(module), {x: values[x] for x in list_constants([module])})
            )
        for module in step, transformation, soap, muon:  # `jit` would cache the patched values.
            unjitted = {
                name: x.__wrapped__
                for name, x in vars(module).items()
                if hasattr(x, "lower") and callable(x)
            }
            stack.enter_context(mock.patch.dict(vars(module), unjitted))
        yield


class Ablation:
    """Scores variants of a method on one problem, as the tables of the benchmark do."""

    def __init__(self, method: str, modules: Sequence[Any], name: str, seeds: range) -> None:
        is_supervised = name in catalog.SUPERVISED
        self.is_halved = is_supervised and method != METAGRAD_ADAMW
        self.scorer = Scorer(name, seeds, 2 if self.is_halved else 1)
        self.reference_scorer = Scorer(name, seeds)
        self.summarize = np.mean if is_supervised else np.max
        self.defaults = list_constants(modules)

        @jax.jit
        def train(values: dict[str, Any], scheduled: Any, initial: tuple) -> Any:
            with patch_constants(modules, values):
                return self.scorer.train(method, Settings(scheduled), initial)

        self.train = train

    def compute_ratio(self, changes: dict[str, float], scheduled: bool) -> float:
        """Returns the variant's cost over Adam's."""
        values = jax.tree.map(np.float32, self.defaults | changes)
        train = functools.partial(self.train, values, scheduled)
        costs = [self.scorer.compute_cost(train, seed) for seed in self.scorer.seeds]
        reference, _ = self.reference_scorer.get_recorded_adam_costs(scheduled or self.is_halved)
        return self.summarize(costs) / self.summarize(reference)


def compute_table(method: str, problems: Sequence[str], seeds: range, scheduled: bool) -> str:
    """Returns a table whose cells hold the ratios with a constant halved and doubled."""
    ablations = {name: Ablation(method, MODULES[method], name, seeds) for name in problems}

    def compute_cells(changes: dict[str, float]) -> dict[str, str]:
        ratios = {name: x.compute_ratio(changes, scheduled) for name, x in ablations.items()}
        supervised = [ratios.pop(name) for name in problems if name in catalog.SUPERVISED]
        means = {"Supervised": statistics.geometric_mean(supervised)} if supervised else {}
        return {name: f"{ratio:.2f}" for name, ratio in (means | ratios).items()}

    rows = [{"Constant": "None"} | compute_cells({})]
    for name, value in list_constants(MODULES[method]).items():
        half, double = (compute_cells({name: factor * value}) for factor in (0.5, 2))
        cells = {column: f"{half[column]}, {double[column]}" for column in half}
        rows.append({"Constant": f"`{name}` {value:.3g}"} | cells)
    return format_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", nargs="?", choices=MODULES, default=METAGRAD_ADAMW)
    parser.add_argument("--problems", nargs="+", choices=catalog.PROBLEMS, default=PROBLEMS)
    parser.add_argument("--seed-count", type=int, default=2)
    parser.add_argument("--constant", action="store_true", help="use no schedule")
    args = parser.parse_args()
    print(compute_table(args.method, args.problems, range(args.seed_count), not args.constant))


if __name__ == "__main__":
    main()
