"""Converts user data, such as lists and data frames, to NumPy arrays and CSR matrices."""

from typing import Any

import jax
import numpy as np
from scipy import sparse

from metagrad_optax.streaming.errors import StreamError


def to_array(data: Any) -> Any:
    """Return a NumPy array with NaN for missing values, or a CSR matrix for sparse data."""
    if sparse.issparse(data):
        return data.tocsr()
    try:
        array = np.asarray(data)
        if np.ma.is_masked(data):
            return np.where(data.mask, np.nan, array.astype(float))
        if array.dtype.kind in "biufV":
            return array
        if array.dtype.kind == "c":
            raise TypeError("complex numbers are not supported")
        # Only NaT and NaN compare unequal to themselves.
        return np.where(array != array, np.nan, array.astype(float))
    except (TypeError, ValueError) as error:
        raise StreamError(
            f"The stream must hold rectangular arrays of numbers, with none missing ({error}). "
            "Pass several arrays as a tuple, and a list of chunks as `iter(chunks)`."
        ) from error


def to_dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else array


def to_canonical_csr(X: Any) -> sparse.csr_array:
    """Return float rows with sorted, unique indices and no stored zeros. `X` is not modified."""
    if not (sparse.issparse(X) and X.format == "csr" and X.dtype.kind == "f"):
        X = sparse.csr_array(X.astype(float))
    if not (X.has_canonical_format and X.data.all()):
        X = X.copy()
        X.sum_duplicates()
        X.eliminate_zeros()
    return X


def drop_empty_columns(X: Any) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the indices of the columns in which `X` stores an entry, and those columns of `X`."""
    columns, indices = np.unique(X.indices, return_inverse=True)
    return columns, sparse.csr_array((X.data, indices, X.indptr), (X.shape[0], len(columns)))


def find_unique_indices(indices: np.ndarray) -> np.ndarray:
    """Return `np.unique(indices)` by sorting, which is ten times as fast as NumPy's hashing."""
    ordered = np.sort(indices)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


class ChunkReader:
    """Converts chunks to arrays, and puts a data frame's columns in the first chunk's order.

    Attributes:
        columns: The column names of each data frame, by its leaf index in a chunk.
    """

    def __init__(self, columns: dict[int, tuple] | None) -> None:
        self.columns = columns

    def read_array(self, data: Any, leaf_index: int = 0) -> Any:
        """Convert the leaf of a chunk that has the index `leaf_index`."""
        if not hasattr(data, "columns"):
            return to_array(data)
        names, known = tuple(data.columns), self.columns or {}
        expected = known.get(leaf_index, names)
        if names != expected and (set(names) != set(expected) or len(set(expected)) != len(names)):
            raise StreamError(
                f"Every chunk must have the same columns. Got {list(expected)[:20]}, then "
                f"{list(names)[:20]}. Rename them, or pass arrays to match columns by position."
            )
        self.columns = known | {leaf_index: expected}
        return to_array(data if names == expected else data[list(expected)])

    def read_chunk(self, chunk: Any) -> Any:
        """Convert a pytree. Tuples and dictionaries are nodes; lists and data frames are leaves."""
        leaves, structure = jax.tree.flatten(chunk, is_leaf=lambda node: isinstance(node, list))
        return jax.tree.unflatten(structure, map(self.read_array, leaves, range(len(leaves))))
