"""Rejects a column that float32 cannot resolve, for models that cannot subtract its offset."""

import math
from typing import Any

import numpy as np

from metagrad_optax.linear_model.centering import FLOAT64_TOLERANCE, find_float32_columns
from metagrad_optax.streaming import conversion
from metagrad_optax.streaming.errors import StreamError

# With a smaller spread relative to its magnitude, a column has under 2⁸ distinct float32 values.
MIN_RELATIVE_SPREAD = 2.0**-15
# A column as large as a timestamp needs a larger spread, or its weight converges too slowly.
TIMESTAMP_MAGNITUDE, MIN_TIMESTAMP_SPREAD = 1e8, 2.0**-5
# The check needs this many rows, and samples at most this many from each chunk.
MIN_ROW_COUNT, MAX_SAMPLE_SIZE = 100, 256
# Wider rows are not checked, so that the sample stays small.
MAX_COLUMN_COUNT = 2**12


def describe_column(column: int, column_names: Any) -> str:
    return str(column) if column_names is None else f"{column} ({column_names[column]!r})"


class ResolutionChecker:
    """Samples the rows of successive chunks, and checks the columns once it has enough."""

    def __init__(self) -> None:
        self.samples: list[np.ndarray] | None = []

    def check_chunk(self, X: Any, column_names: Any = None) -> None:
        if self.samples is None or X.dtype.itemsize <= 4 or X.shape[1] > MAX_COLUMN_COUNT:
            return
        stride = math.ceil(X.shape[0] / MAX_SAMPLE_SIZE) or 1
        self.samples.append(conversion.to_dense(X[::stride]).astype(float))
        if sum(map(len, self.samples)) < MIN_ROW_COUNT:
            return
        rows, self.samples = np.sort(np.concatenate(self.samples), axis=0), None
        low, high = rows[len(rows) // 10], rows[-len(rows) // 10]  # Deciles exclude outliers.
        with np.errstate(invalid="ignore"):
            spread, magnitude = high - low, np.abs(high)
        is_unresolved = (spread < MIN_RELATIVE_SPREAD * magnitude) & ~find_float32_columns(rows)
        is_timestamp = magnitude > TIMESTAMP_MAGNITUDE
        is_unresolved |= is_timestamp & (spread < MIN_TIMESTAMP_SPREAD * magnitude)
        is_unresolved &= FLOAT64_TOLERANCE * magnitude < spread  # A constant column is valid.
        if is_unresolved.any():
            column = int(is_unresolved.argmax())
            raise StreamError(
                f"Column {describe_column(column, column_names)} varies by about "
                f"{spread[column]:.3g} around {high[column]:.10g}, which is too little for "
                "float32. Subtract an offset from it, or use `MetaGradRegressor` or "
                "`MetaGradClassifier` with `fit_intercept=True`, which subtract one."
            )
