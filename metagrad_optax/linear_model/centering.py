"""Subtracts large offsets, such as a timestamp's, before rows are cast to float32."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from metagrad_optax.streaming import conversion

# A relative difference from a column's offset up to this size is rounding error: a few dozen units
# in the last place in float64, or a few in float32.
FLOAT64_TOLERANCE, FLOAT32_TOLERANCE = 2.0**-46, 2.0**-21
# Offsets are reviewed after each period of this many rows. One is wrong if its distance from the
# period's values exceeds this multiple of their range, which is about 100 standard deviations.
REVIEW_PERIOD, MAX_GAP_RATIO = 512, 16


def find_float32_columns(X: np.ndarray) -> np.ndarray:
    """Return the mask of the columns that float32 represents exactly."""
    with np.errstate(over="ignore"):
        return (X.astype(np.float32) == X).all(axis=0)


def _compute_median(X: np.ndarray) -> Any:
    """Return each column's median. Of two middle values, it is the one nearer to 0."""
    low, high = np.sort(X, axis=0)[[(len(X) - 1) // 2, len(X) // 2]]
    return np.where(np.abs(low) < np.abs(high), low, high)


def _zero_small_values(differences: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
    np.putmask(differences, np.abs(differences) <= tolerances, 0)
    return differences


class Centering(NamedTuple):
    """The offsets that are subtracted, in float64, from the targets and from some columns.

    Attributes:
        columns: The sorted indices of the columns that have an offset.
        offsets: The offset of each. For sparse rows, none is 0.
        tolerances: For each, the largest difference from the offset that is set to 0.
        target_offset: The offset of the targets.
    """

    columns: np.ndarray = np.zeros(0, int)
    offsets: np.ndarray = np.zeros(0)
    tolerances: np.ndarray = np.zeros(0)
    target_offset: float = 0.0

    @classmethod
    def from_rows(cls, X: Any, targets: np.ndarray | None) -> "Centering":
        """Return the medians, which resist an outlier and keep a mostly zero column sparse."""
        if sparse.issparse(X):
            columns, X = conversion.drop_empty_columns(X)
            frequent = np.flatnonzero(2 * np.bincount(X.indices) >= X.shape[0])
            centering = cls.from_rows(X[:, frequent].toarray(), targets)
            return centering._replace(columns=columns[frequent]).drop_zero_offsets()
        offsets = _compute_median(X).astype(float)
        # The tolerance must stay below ½, since a difference between integers is exact.
        is_float32 = find_float32_columns(X) & (FLOAT32_TOLERANCE * np.abs(offsets) < 0.5)
        tolerances = np.abs(offsets) * np.where(is_float32, FLOAT32_TOLERANCE, FLOAT64_TOLERANCE)
        target_offset = 0.0 if targets is None else float(_compute_median(targets))
        return cls(np.arange(X.shape[1]), offsets, tolerances, target_offset)

    def drop_zero_offsets(self) -> "Centering":
        mask = self.offsets != 0
        return Centering(
            self.columns[mask], self.offsets[mask], self.tolerances[mask], self.target_offset
        )

    def center_features(self, X: Any) -> Any:
        """Return `X` minus the offsets. A column that is constant up to rounding becomes 0."""
        column_count = len(self.columns)
        if not column_count:
            return X
        if isinstance(X, np.ndarray):
            if column_count == X.shape[1]:
                return _zero_small_values(X - self.offsets, self.tolerances)
            X = X.astype(float)
            differences = X[:, self.columns] - self.offsets
            X[:, self.columns] = _zero_small_values(differences, self.tolerances)
            return X
        row_count = X.shape[0]
        data, indices = np.tile(self.offsets, row_count), np.tile(self.columns, row_count)
        X = X - sparse.csr_array((data, indices, column_count * np.arange(row_count + 1)), X.shape)
        _zero_small_values(X.data, self._get_column_values(self.tolerances, X.indices))
        return conversion.to_canonical_csr(X)

    def get_offsets(self, columns: np.ndarray) -> np.ndarray:
        return self._get_column_values(self.offsets, columns)

    def _get_column_values(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the entry of `values` for each of `columns`, or 0 if the column has no offset."""
        indices = np.searchsorted(self.columns, columns)
        has_offset = np.append(self.columns, [-1])[indices] == columns
        return np.append(values, [0])[indices] * has_offset


class OffsetReview(NamedTuple):
    """Switches each offset between its median and 0, if the other fits far better.

    The rows that gave the medians may have been corrupt, and so may any later ones. With only these
    two choices, a column that has a trend is not recentred again and again.

    Attributes:
        medians: The initial `Centering.offsets`.
        tolerances: The initial `Centering.tolerances`.
        minima: The minimum of each of those columns in this period.
        maxima: The maximum.
        rows_left: The number of rows until the period ends.
    """

    medians: np.ndarray
    tolerances: np.ndarray
    minima: Any = np.inf
    maxima: Any = -np.inf
    rows_left: int = REVIEW_PERIOD

    def add_rows(self, X: np.ndarray) -> "OffsetReview":
        X = X[:, : len(self.medians)]
        minima, maxima = np.minimum(self.minima, X.min(0)), np.maximum(self.maxima, X.max(0))
        return OffsetReview(self.medians, self.tolerances, minima, maxima, self.rows_left - len(X))

    def start_period(self) -> "OffsetReview":
        return OffsetReview(self.medians, self.tolerances)

    def revise_centering(self, centering: Centering) -> Centering | None:
        """Return the better offsets for this period's rows, or None if no offset is wrong."""
        ranges, midpoints = self.maxima - self.minima, (self.maxima + self.minima) / 2
        alternatives = self.medians - centering.offsets
        gaps = np.abs(midpoints - centering.offsets)
        is_better = (np.abs(midpoints - alternatives) < gaps - ranges) & (ranges > 0)
        # A column that has drifted far from both offsets gains nothing from a switch.
        is_near = MAX_GAP_RATIO * np.maximum(ranges, np.abs(midpoints - alternatives)) < gaps
        if not np.any(is_better & is_near):
            return None
        offsets = np.where(is_better, alternatives, centering.offsets)
        return centering._replace(offsets=offsets, tolerances=self.tolerances * (offsets != 0))
