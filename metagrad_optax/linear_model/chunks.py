"""Converts and validates the `(X, y, sample_weight)` chunks of `run_linear`."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core import validation
from metagrad_optax.linear_model import losses
from metagrad_optax.linear_model.labels import StreamLabelEncoder
from metagrad_optax.linear_model.resolution import ResolutionChecker
from metagrad_optax.streaming import conversion
from metagrad_optax.streaming.errors import StreamError
from metagrad_optax.streaming.result import Result


def _check_shapes(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """Return the chunk with `y` as a vector, and with sample weights of 1 if there are none."""
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if X.ndim != 2 or y.ndim != 1 or X.shape[0] != len(y):
        raise StreamError(
            "`X` must be a matrix and `y` a vector of the same length. "
            f"Got shapes {X.shape} and {y.shape}."
        )
    sample_weight = np.ones(len(y), np.float32) if sample_weight is None else sample_weight
    if sample_weight.shape != y.shape or not validation.is_traced(sample_weight):
        check_sample_weight(sample_weight, len(y))
    return X, y, sample_weight


def check_sample_weight(sample_weight: np.ndarray, row_count: int) -> None:
    if sample_weight.shape != (row_count,):
        raise StreamError(
            f"`sample_weight` must have one entry per row, with shape ({row_count},). Got shape "
            f"{sample_weight.shape}."
        )
    if (is_negative := sample_weight < 0).any():
        row = is_negative.argmax()
        raise StreamError(
            f"`sample_weight` must be non-negative, got {sample_weight[row]} in row {row}."
        )


class LinearChunkReader:
    """Converts every chunk of a stream alike, and collects the metadata that `resume` needs."""

    def __init__(self, loss: losses.Loss, classes: Any, resume: Result | None) -> None:
        self.loss, self.reader = loss, conversion.ChunkReader(resume.columns if resume else None)
        classes = None if classes is None else tuple(np.unique(classes).tolist())
        classes = (resume.classes if resume else None) or classes
        self.encoder = StreamLabelEncoder(classes, loss.target_type == "multiclass")

    def read_chunk(self, chunk: Any) -> tuple[Any, Any, Any]:
        if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
            raise StreamError("Each chunk must be `(X, y)` or `(X, y, sample_weight)`.")
        X, y, sample_weight = (*chunk, None)[:3]
        X = self.reader.read_array(X)
        y = self.encoder.encode_chunk(y) if self.loss.is_classification else conversion.to_array(y)
        if self.loss.target_type == "count":
            losses.check_counts(y)
        sample_weight = None if sample_weight is None else conversion.to_array(sample_weight)
        return _check_shapes(X, y, sample_weight)

    def read_traced(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        y = jnp.asarray(y)
        y = self.encoder.encode_traced(y) if self.loss.is_classification else y
        if validation.is_traced(sample_weight):
            sample_weight = jnp.asarray(sample_weight)
        elif sample_weight is not None:
            sample_weight = conversion.to_array(sample_weight)
        return _check_shapes(jnp.asarray(X), y, sample_weight)

    def check_resolution(self, chunks: Iterable[tuple]) -> Iterator[tuple]:
        """Yield `chunks`, and raise if float32 cannot resolve a column."""
        checker = ResolutionChecker()
        for chunk in chunks:
            checker.check_chunk(chunk[0], self.get_feature_names())
            yield chunk

    def get_feature_names(self) -> tuple | None:
        """Return the column names of `X`, if it is a data frame."""
        return (self.reader.columns or {}).get(0)

    def get_metadata(self) -> dict[str, Any]:
        return {"classes": self.encoder.classes, "columns": self.reader.columns}

    def get_params_spec(self, X: Any) -> jax.ShapeDtypeStruct:
        """Return the shape and the dtype of the weights for the rows `X`."""
        prefers_float64 = X.dtype.kind in "biu" or X.dtype.itemsize > 4
        dtype = jax.dtypes.canonicalize_dtype(float if prefers_float64 else np.float32)
        output_shape = (len(self.encoder.classes or ()),) if self.encoder.is_multiclass else ()
        return jax.ShapeDtypeStruct((*output_shape, X.shape[1]), dtype)
