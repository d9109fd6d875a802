"""Converts and validates the arrays of `run_panel`. A JAX array stays on its devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metagrad_optax.linear_model.chunks import LinearChunkReader
from metagrad_optax.linear_model.labels import StreamLabelEncoder
from metagrad_optax.linear_model.resolution import ResolutionChecker
from metagrad_optax.streaming import conversion
from metagrad_optax.streaming.errors import StreamError

# Whether float32 can resolve the columns is checked on at most this many series.
MAX_CHECKED_SERIES = 16


def _stack_series(name: str, arrays: list[np.ndarray]) -> np.ndarray:
    """Return one array, in which NaN pads the shorter series."""
    row_shapes = {array.shape[1:] for array in arrays if array.size}
    if len(row_shapes) != 1 or not all(array.ndim for array in arrays):
        raise StreamError(
            f"`{name}` must hold an array of rows for each series, with the same columns and at "
            f"least one row in all. Got the shapes {sorted({x.shape for x in arrays})[:5]}."
        )
    dtype = np.result_type(np.float32, *{x.dtype if x.dtype.kind == "f" else float for x in arrays})
    stacked = np.full((len(arrays), max(map(len, arrays)), *row_shapes.pop()), np.nan, dtype)
    for target, array in zip(stacked, arrays, strict=True):
        if array.size:
            target[: len(array)] = array
    return stacked


def _read_array(name: str, data: Any, read_series: Callable[[Any], Any]) -> Any:
    if isinstance(data, list | tuple):
        return _stack_series(name, [conversion.to_dense(read_series(entry)) for entry in data])
    return data if isinstance(data, jax.Array) else read_series(data)


def _encode_labels(y: Any, encoder: StreamLabelEncoder) -> Any:
    """Return class indices, with NaN for a missing label. All series share the classes."""
    if isinstance(y, jax.Array) and not y.is_fully_addressable:
        if encoder.classes is None:
            raise ValueError("The labels `y` are on several hosts, so `classes` is required.")
        shards = [
            jax.device_put(encoder.encode_chunk(shard.data), shard.device)
            for shard in y.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(y.shape, y.sharding, shards)
    if not isinstance(y, list | tuple):
        return encoder.encode_chunk(y)
    labels = [np.ma.asarray(entry, object) for entry in y]
    if any(entry.ndim != 1 for entry in labels):
        raise StreamError("`y` must hold a vector of labels for each series.")
    indices = encoder.encode_chunk(np.ma.concatenate(labels))
    return _stack_series("y", np.split(indices, np.cumsum([len(x) for x in labels])[:-1]))


def _check_lengths(X: Any, name: str, values: Any) -> None:
    """Raise if two lists differ in a series' length, which padding would hide."""
    if isinstance(X, list | tuple) and isinstance(values, list | tuple):
        for index, (features, entry) in enumerate(zip(X, values, strict=False)):
            if np.shape(features)[:1] != np.shape(entry)[:1]:
                raise StreamError(
                    f"`X` and `{name}` must have the same number of rows in each series. In series "
                    f"{index}, got the shapes {np.shape(features)} and {np.shape(entry)}."
                )


def _check_resolution(X: np.ndarray, column_names: Any) -> None:
    for features in X[:: -(-len(X) // MAX_CHECKED_SERIES)]:
        ResolutionChecker().check_chunk(features[np.isfinite(features).all(axis=1)], column_names)


def read_panel(
    reader: LinearChunkReader, X: Any, y: Any, sample_weight: Any, is_first_call: bool
) -> tuple[tuple[Any, Any, Any], jax.ShapeDtypeStruct]:
    """Return the three arrays, and the spec of one series' parameters."""
    features = _read_array("X", X, reader.reader.read_array)
    if reader.loss.is_classification:
        targets = _encode_labels(y, reader.encoder)
    else:
        targets = _read_array("y", y, conversion.to_array)
    weights: Any = np.ones(targets.shape, np.float32)
    if sample_weight is not None:
        weights = _read_array("sample_weight", sample_weight, conversion.to_array)
    if (
        features.ndim != 3
        or not len(features)
        or {targets.shape, weights.shape} != {features.shape[:2]}
    ):
        raise StreamError(
            "`X` must have the shape (series, rows, features) with at least one series, and `y` "
            f"and `sample_weight` the shape (series, rows). Got {features.shape}, {targets.shape} "
            f"and {weights.shape}. For a single series, use `run_linear`."
        )
    _check_lengths(X, "y", y)
    _check_lengths(X, "sample_weight", sample_weight)
    spec = reader.get_params_spec(jax.ShapeDtypeStruct(features.shape[1:], features.dtype))
    if is_first_call and spec.dtype == np.float32 and isinstance(features, np.ndarray):
        _check_resolution(features, reader.get_feature_names())
    return (features, targets, weights), spec


def cast_rows(rows: tuple, dtype: Any) -> tuple:
    """Return the arrays in `dtype`. A value that overflows becomes infinite, and is reported."""
    with np.errstate(over="ignore"):
        return tuple(array.astype(dtype, copy=False) for array in rows)
