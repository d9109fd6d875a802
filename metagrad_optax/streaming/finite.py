"""Locates the first row whose input is invalid, or whose update is not finite."""

import bisect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse


def is_finite(*arrays: Any) -> bool:
    """Return whether every entry of every array is finite."""
    return all(np.isfinite(np.asarray(array)).all() for array in arrays)


def get_stored_values(array: Any) -> np.ndarray:
    """Return a dense array itself, or the stored entries of a CSR matrix."""
    return array.data if sparse.issparse(array) else array


def find_first_entry(array: Any, mask: np.ndarray) -> tuple[int, ...] | None:
    """Return the index (row, column, ...) of the first True in `mask`, or None if there is none.

    `mask` has the shape of `get_stored_values(array)`.
    """
    if not mask.any():
        return None
    offset = mask.argmax()
    if sparse.issparse(array):
        return int(array.indptr.searchsorted(offset, "right")) - 1, int(array.indices[offset])
    return tuple(map(int, np.unravel_index(offset, mask.shape)))


def convert_values(
    arrays: Iterable[Any], dtypes: Iterable[Any]
) -> tuple[list[np.ndarray], tuple[int, ...] | None]:
    """Cast the stored values of each array to its dtype.

    Returns:
        The cast values, and the index of the first entry that is not finite or does not fit in its
        dtype: (row,) or (row, column). The index is None if all entries are valid.
    """
    converted, invalid_entries = [], []
    for array, dtype in zip(arrays, dtypes, strict=True):
        values = get_stored_values(array)
        with np.errstate(over="ignore"):
            cast = values.astype(dtype)
        is_valid = values == cast if cast.dtype.kind in "iu" else np.isfinite(cast)
        converted.append(cast)
        if entry := find_first_entry(array, ~is_valid):
            invalid_entries.append(entry[:2])
    return converted, min(invalid_entries, key=lambda entry: entry[0], default=None)


def run_finite_prefix[T](
    run_rows: Callable[[int], T | None], row_count: int
) -> tuple[T | None, int]:
    """Run a block of rows, or by bisection its longest prefix whose outcome is finite.

    Args:
        run_rows: Returns the outcome of the first n rows, or None if that is not finite. It must
            have no side effects.
        row_count: The number of rows in the block.

    Returns:
        The outcome of the prefix, which is None if the prefix is empty, and its length. A length
        below `row_count` is the index of the row that diverges.
    """
    if (outcome := run_rows(row_count)) is not None:
        return outcome, row_count
    length = bisect.bisect(range(1, row_count), False, key=lambda n: run_rows(n) is None)
    return run_rows(length) if length else None, length
