"""Mean squared error of combined forecasts, on real sets and on random sets with faults."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import metagrad_optax as mg
from benchmarks import spoiled_forecasts
from benchmarks.tasks import DATA_DIRECTORY, compute_geometric_mean
from metagrad_optax.sklearn import ForecastCombiner

SPOILED_SET_COUNT = 200


def _compute_squared_error(weights: np.ndarray, row: tuple) -> np.ndarray:
    return (weights @ row[0] - row[1]) ** 2


def measure_combiner_loss(forecasts: np.ndarray, y: np.ndarray) -> float:
    return ForecastCombiner().fit(forecasts, y).progressive_loss_


def measure_optimizer_loss(tx: Any, forecasts: np.ndarray, y: np.ndarray) -> float:
    # The runner works in float32, where a common offset would cost significant digits.
    offset, expert_count = forecasts.mean(axis=1), forecasts.shape[1]
    stream = forecasts - offset[:, None], y - offset
    return float(
        mg.run_online(
            tx, _compute_squared_error, np.full(expert_count, 1 / expert_count), stream
        ).losses.mean()
    )


def measure_loss_ratios(**extra_methods: Callable[[np.ndarray, np.ndarray], float]) -> pd.DataFrame:
    """Return the losses on the real sets, divided by that of fixed share tuned in hindsight."""
    reference = pd.read_csv(DATA_DIRECTORY / "experts.csv", index_col=0)
    methods, rows = {"ForecastCombiner": measure_combiner_loss} | extra_methods, {}
    for name in reference.index:
        table = pd.read_csv(DATA_DIRECTORY / "experts" / f"{name}.csv.gz").to_numpy()
        rows[name] = {
            label: measure_loss(table[:, :-1], table[:, -1])
            for label, measure_loss in methods.items()
        }
    table = pd.DataFrame(rows).T.join(reference[["mlpol", "best_expert", "uniform"]])
    return table.div(reference["fixed_share_tuned"], axis=0)


def measure_spoiled_ratios(seeds: Iterable[int]) -> pd.Series:
    """Return the combiner's loss for each seed, over the lower of MLpol's and equal weights'."""
    peers, ratios = (spoiled_forecasts.predict_mlpol, spoiled_forecasts.predict_equal_weights), {}
    for seed in seeds:
        case = spoiled_forecasts.make_spoiled_forecasts(seed)
        error = case.compute_error(ForecastCombiner().fit(case.forecasts, case.y).predictions_)
        ratios[seed] = error / min(case.compute_error(f(case.forecasts, case.y)) for f in peers)
    return pd.Series(ratios)


def main() -> None:
    squint, simplex = (
        partial(measure_optimizer_loss, tx) for tx in (mg.squint(), mg.metagrad(mg.Simplex()))
    )
    table = measure_loss_ratios(squint=squint, simplex=simplex)
    table.loc["geometric mean"] = table.apply(compute_geometric_mean)
    print(table.to_string(float_format="{:.3f}".format))
    ratios = measure_spoiled_ratios(range(SPOILED_SET_COUNT))
    print(f"\nOn {len(ratios)} sets with faults, over the better of MLpol and equal weights:")
    print(ratios.quantile([0.1, 0.5, 0.9, 0.99, 1]).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
