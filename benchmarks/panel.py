"""The time and the memory of `run_panel`, beside a loop over `run_linear`, on the default device.

The data is generated, and only the package's own dependencies are needed.
"""

import argparse
import resource
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import metagrad_optax as mg

ROW_COUNT, FEATURE_COUNT, REPEAT_COUNT = 200, 14, 3


def make_panel(series_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((series_count, ROW_COUNT, FEATURE_COUNT), np.float32)
    weights = rng.standard_normal((series_count, FEATURE_COUNT), np.float32)
    return X, np.einsum("srf,sf->sr", X, weights) + rng.standard_normal(X.shape[:2], np.float32)


def measure_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that `function` takes, and its output."""
    start = time.perf_counter()
    output = jax.block_until_ready(function())
    return time.perf_counter() - start, output


def get_peak_megabytes() -> float:
    """Return the accelerator's peak memory, or on a CPU that of the process, on Linux."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics:
        return statistics["peak_bytes_in_use"] / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure_panel(series_count: int, loop_count: int, horizon: int) -> dict[str, float]:
    """Return the figures for one size. The loop's time is scaled up from `loop_count` series."""
    (X, y), tx, loop_count = make_panel(series_count), mg.metagrad(), min(loop_count, series_count)

    def run_panel() -> np.ndarray:
        return np.asarray(mg.run_panel(tx, X, y, "squared", horizon=horizon).predictions)

    def run_loop(count: int) -> np.ndarray:
        runs = (mg.run_linear(tx, X[i], y[i], "squared", horizon=horizon) for i in range(count))
        return np.array([run.predictions for run in runs])

    first_seconds, predictions = measure_call(run_panel)
    seconds = min(measure_call(run_panel)[0] for _ in range(REPEAT_COUNT))
    run_loop(1)  # Compiles the loop.
    loop_seconds, expected = measure_call(lambda: run_loop(loop_count))
    loop_seconds *= series_count / loop_count
    return {
        "first call, s": first_seconds,
        "panel, s": seconds,
        "loop, s": loop_seconds,
        "speedup": loop_seconds / seconds,
        "peak MB": get_peak_megabytes(),
        "max difference": np.abs(predictions[:loop_count] - expected).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--loop-series", type=int, default=200, help="how many the loop runs")
    parser.add_argument("--horizon", type=int, default=1)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.local_devices()[0].device_kind}")
    for series_count in sorted(arguments.series):  # The peak memory never falls.
        figures = measure_panel(series_count, arguments.loop_series, arguments.horizon)
        print(f"{series_count} series:", "; ".join(f"{k} {v:.4g}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
