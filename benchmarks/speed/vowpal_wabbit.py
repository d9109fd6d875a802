"""Times Vowpal Wabbit on the streams of `benchmarks.speed.streams`."""

import json
from pathlib import Path

from benchmarks import vowpal_wabbit
from benchmarks.speed.streams import load_rows
from benchmarks.speed.timing import Measurement

WORKER_SCRIPT = Path(__file__).with_name("vowpal_wabbit_worker.py")
MIN_HASH_BITS = 10


def measure_vowpal_wabbit(algorithm_flag: str, size: int | str) -> Measurement:
    """Return the worker's measurement of a pass over a text file of the rows."""
    X, y = load_rows(size)
    # The weight table is no larger than the features need.
    hash_bits = max(X.shape[1].bit_length(), MIN_HASH_BITS)
    options = [algorithm_flag, "--loss_function=logistic", f"-b{hash_bits}"]
    rows = vowpal_wabbit.format_rows(X, y, digit_count=6)
    output = vowpal_wabbit.run_python([str(WORKER_SCRIPT), str(len(y)), *options], rows)
    return Measurement(*json.loads(output))
