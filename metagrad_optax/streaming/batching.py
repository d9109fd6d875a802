"""Splits a chunk, which is a pytree of host arrays, into validated blocks of rows."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from metagrad_optax.streaming import conversion, errors, finite

# The approximate number of elements in a block, which keeps it in cache and memory use constant.
BLOCK_ELEMENTS = 2**18
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 8, 2048


def count_rows(chunk: Any) -> int:
    shapes = [leaf.shape for leaf in jax.tree.leaves(chunk)]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise errors.StreamError(
            "The stream's arrays must have the same length, with one row per round. Got shapes "
            f"{shapes}."
        )
    return shapes[0][0]


def choose_block_size(chunk: Any, extra_row_elements: int = 0) -> int:
    """Return the rows per block. It ignores the chunk's length, so all chunks share one loop."""
    row_elements = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(chunk))
    row_count = BLOCK_ELEMENTS // max(row_elements + extra_row_elements, 1)
    return min(max(row_count, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)


def slice_rows(chunk: Any, start: int, stop: int | None = None) -> Any:
    return jax.tree.map(lambda leaf: leaf[start:stop], chunk)


def iterate_blocks(chunk: Any, block_size: int, dtype: Any, first_row: int) -> Iterator[Any]:
    """Yield dense blocks in `dtype`, or in JAX's canonical dtypes if that is None.

    Raises:
        StreamError: At the first row that is not finite, after yielding the rows before it. Rows
            are numbered from `first_row`.
    """
    for start in range(0, count_rows(chunk), block_size):
        leaves, structure = jax.tree.flatten(slice_rows(chunk, start, start + block_size))
        dtypes = [dtype or jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]
        leaves, invalid_entry = finite.convert_values(map(conversion.to_dense, leaves), dtypes)
        block = jax.tree.unflatten(structure, leaves)
        if invalid_entry is None:
            yield block
            continue
        row, *column = invalid_entry
        if row:
            yield slice_rows(block, 0, row)
        raise errors.make_nonfinite_input_error(first_row + start + row, *column)


def check_row_shapes(expected: Any, actual: Any) -> None:
    if expected != actual:
        raise errors.StreamError(
            f"Every row of a stream must have the same shapes. Got {expected}, then {actual}."
        )


def concatenate_and_pad(first: Any, second: Any, row_count: int) -> Any:
    """Return the rows of two blocks, followed by rows of zeros up to `row_count`."""
    check_row_shapes(*(jax.tree.map(lambda x: x.shape[1:], block) for block in (first, second)))

    def concatenate_leaves(head: np.ndarray, tail: np.ndarray) -> np.ndarray:
        padded = pad_rows(head, row_count, np.result_type(head, tail))
        padded[len(head) : len(head) + len(tail)] = tail
        return padded

    return jax.tree.map(concatenate_leaves, first, second)


def pad_rows(array: np.ndarray, row_count: int, dtype: Any) -> np.ndarray:
    """Return `array` in `dtype`, followed by rows of zeros up to `row_count`."""
    padded = np.zeros((row_count, *array.shape[1:]), dtype)
    padded[: len(array)] = array
    return padded
