"""Timing of a workload that may run asynchronously on a JAX device."""

from collections.abc import Callable
from typing import Any

import jax

from benchmarks.speed.timing import Measurement, Workload, get_host_peak_megabytes, time_workload
from benchmarks.speed.vowpal_wabbit import measure_vowpal_wabbit


def get_device_kind() -> str:
    return jax.devices()[0].device_kind


def get_peak_megabytes() -> float:
    """Return the peak memory of the accelerator if there is one, and otherwise of the host."""
    if jax.default_backend() == "cpu":
        return get_host_peak_megabytes()
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20


def measure_workload(prepare: Callable[[str, Any], Workload], name: str, size: Any) -> Measurement:
    """Time `prepare(name, size)`'s workload, waiting for the result of each call."""
    jax.jit(lambda x: x + 1)(0.0)  # Starts the back end, which is not part of any workload.

    def prepare_blocking() -> Workload:
        run_workload, unit_count = prepare(name, size)
        return lambda: jax.block_until_ready(run_workload()), unit_count

    return time_workload(prepare_blocking, get_peak_megabytes)


def measure_case(workload: Callable[..., Any], name: str, size: int | str) -> Measurement:
    """Time one case. Vowpal Wabbit times itself, in another interpreter."""
    if workload is measure_vowpal_wabbit:
        return measure_vowpal_wabbit(name, size)
    return measure_workload(workload, name, size)
