"""The timing loop. It uses only the standard library, because Vowpal Wabbit's process shares it."""

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# A function to time, and the number of rows or steps that one call of it processes.
Workload = tuple[Callable[[], Any], int]

# After its first call, a workload is repeated until both are reached. The fastest call counts.
MIN_SECONDS, MIN_CALL_COUNT = 1.0, 2


class Measurement(NamedTuple):
    """The cost of one workload."""

    microseconds_per_unit: float
    first_call_extra_seconds: float
    peak_increase_megabytes: float


def get_host_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, ru_maxrss starts at the parent's peak, which would hide that of a small process.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10


def time_workload(
    prepare: Callable[[], Workload],
    get_peak_megabytes: Callable[[], float] = get_host_peak_megabytes,
) -> Measurement:
    """Time the workload that `prepare` returns. Only the memory figure includes `prepare`."""
    initial_peak = get_peak_megabytes()
    run_workload, unit_count = prepare()
    durations: list[float] = []
    while len(durations) <= MIN_CALL_COUNT or sum(durations[1:]) < MIN_SECONDS:
        start_time = time.perf_counter()
        run_workload()
        durations.append(time.perf_counter() - start_time)
    fastest = min(durations)
    return Measurement(
        fastest / unit_count * 1e6, durations[0] - fastest, get_peak_megabytes() - initial_peak
    )
