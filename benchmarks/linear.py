"""Regret and microseconds per round on the 44 linear tasks, beside the peers and plain NumPy."""

import argparse
import time

import jax
import numpy as np
import pandas as pd

import metagrad_optax as mg
from benchmarks import methods
from benchmarks.tasks import MIN_RATIO, LinearTask, load_linear_tasks, summarize_ratios
from tests import reference

PEERS = ["adam_tuned", "vw_coin", "vw", "river", "vw_oja_newton", "cocob", "dog"]
# NumPy is timed on the first rows only: its coordinate variant takes milliseconds per round.
NUMPY_ROW_COUNT = 250


def time_numpy_reference(task: LinearTask) -> dict[str, float]:
    prediction_bound, sigma, half_width, coordinate_sigma = methods.get_paper_settings(task)
    initial_params = np.zeros(task.X.shape[1])
    projection = reference.make_prediction_bound(prediction_bound)
    learners = {
        "full": reference.ReferenceMetaGrad(initial_params, projection, sigma),
        "sketch": reference.ReferenceMetaGrad(
            initial_params, projection, sigma, methods.SKETCH_RANK
        ),
        "coordinate": reference.ReferenceCoordinate(
            initial_params, -half_width, half_width, coordinate_sigma
        ),
    }
    times = {}
    for name, learner in learners.items():
        start_time = time.perf_counter()
        losses = reference.run_linear(
            learner, task.X[:NUMPY_ROW_COUNT], task.y[:NUMPY_ROW_COUNT], task.loss
        )
        times[f"NumPy {name}"] = (time.perf_counter() - start_time) / len(losses) * 1e6
    return times


def measure_task(task: LinearTask, float64: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Return each method's regret, and its microseconds per round after compilation."""
    variants = methods.build_paper_variants(task)
    optimizers = {
        "metagrad": mg.metagrad(),
        "gradients only": methods.GRADIENTS_ONLY,
        "track=False": mg.metagrad(track=False),
        "rank=0": mg.metagrad(rank=0),
    } | variants
    regrets, times = {}, {}
    for name, tx in optimizers.items():
        regrets[name] = methods.measure_regret(tx, task)
        start_time = time.perf_counter()
        methods.measure_regret(tx, task)
        times[name] = (time.perf_counter() - start_time) / len(task.y) * 1e6
    if float64:
        with jax.enable_x64():
            regrets |= {
                f"{name} 64": methods.measure_regret(tx, task, float)
                for name, tx in variants.items()
            }
    jax.clear_caches()
    return regrets, times | time_numpy_reference(task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", help="only these data sets")
    parser.add_argument("--float64", action="store_true", help="also compare with float64")
    args = parser.parse_args()

    tasks = list(load_linear_tasks(*args.datasets))
    index = [f"{task.name} {task.loss} d={task.X.shape[1]}" for task in tasks]
    measurements = [measure_task(task, args.float64) for task in tasks]
    regrets, times = (pd.DataFrame(rows, index) for rows in zip(*measurements, strict=True))
    recorded = pd.DataFrame([task.reference for task in tasks], index)
    regrets = regrets.join(recorded[["adagrad_tuned", *PEERS]])

    paper_ratios = {}
    for name in ("full", "sketch", "coordinate"):
        published = recorded[f"metagrad_{name}"].dropna()
        paper_ratios[f"{name} / published"] = regrets[name][published.index] / published
        if args.float64:
            paper_ratios[f"{name} float32 / float64"] = regrets[name] / regrets[f"{name} 64"]
    ratios = regrets.div(recorded["adagrad_tuned"], axis=0).clip(lower=MIN_RATIO)
    tables = {
        "Regret": regrets.round(1),
        "Microseconds per round": times.round(1),
        "Regret over tuned AdaGrad's": summarize_ratios(ratios).round(2),
        "The paper's variants": summarize_ratios(paper_ratios).round(3),
    }
    for title, table in tables.items():
        print(f"\n{title}\n{table.to_string()}")


if __name__ == "__main__":
    main()
