"""Validates the estimators' options and data, where scikit-learn's own checks do not."""

import os
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

import metagrad_optax
from metagrad_optax.linear_model import labels
from metagrad_optax.linear_model.chunks import check_sample_weight
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.resolution import describe_column
from metagrad_optax.streaming import conversion, finite

# The arguments for scikit-learn's `validate_data`.
ARRAY_OPTIONS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
# A larger feature overflows float32 in the update, and is usually a sentinel for a missing value.
MAX_FEATURE_MAGNITUDE = 1e32
# The value of NaT, the missing date, after conversion to a number.
NAT_VALUE = float(np.iinfo(np.int64).min)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points to the first frame outside this package."""
    package_directory = os.path.dirname(metagrad_optax.__file__) + os.sep
    warnings.warn(message, category, skip_file_prefixes=(package_directory,))


def make_regression_objective(name: str, quantile: float, delta: float = 1.0) -> Objective:
    """Return the objective of the loss `name`, and warn of a parameter that it does not use."""
    for option, loss, is_set in (
        ("quantile", "quantile", quantile != 0.5),
        ("delta", "huber", delta != 1.0),
    ):
        if is_set and name != loss:
            warn_caller(f'`{option}` has no effect on the {name} loss. Pass `loss="{loss}"`.')
    return Objective.from_name(name, quantile, delta)


def check_boolean(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"`{name}` must be True or False, got {value!r}.")


def is_converted(X: Any, y: Any = None) -> bool:
    """Return whether scikit-learn's conversion, which costs more than an update, is a no-op."""
    values = X.data if type(X) in (sparse.csr_array, sparse.csr_matrix) else X
    return (
        type(values) is np.ndarray
        and X.ndim == 2
        and values.dtype.char in "df"
        and values.size > 0
        and finite.is_finite(values)
        and (y is None or _is_converted_target(y, X.shape[0]))
    )


def _is_converted_target(y: Any, row_count: int) -> bool:
    return (
        type(y) is np.ndarray
        and y.shape == (row_count,)
        and (y.dtype.kind in "biuU" or (y.dtype.kind == "f" and finite.is_finite(y)))
    )


def convert_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(row_count)
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    converted = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    check_sample_weight(converted, row_count)
    return converted


def check_features(X: Any, feature_names: Any) -> None:
    """Reject NaT and sentinel values, and report their row and column."""
    values = finite.get_stored_values(X)
    if not values.size or (values.min() > NAT_VALUE and values.max() < MAX_FEATURE_MAGNITUDE):
        return
    is_invalid = (values == NAT_VALUE) | (np.abs(values) >= MAX_FEATURE_MAGNITUDE)
    if entry := finite.find_first_entry(X, is_invalid):
        row, column = entry
        value = "NaT" if X[entry] == NAT_VALUE else f"{X[entry]:.3g}"
        raise ValueError(
            f"`X` holds {value} in row {row}, column {describe_column(column, feature_names)}. If "
            "that marks a missing value, impute it or drop the row. Otherwise rescale the column "
            f"to below {MAX_FEATURE_MAGNITUDE:g}."
        )


def check_targets(y: Any) -> None:
    """Reject a missing target and report its row, which scikit-learn's error does not."""
    if y is None or sparse.issparse(y):
        return
    y = np.atleast_1d(np.asarray(y))
    if entry := finite.find_first_entry(y, labels.find_missing(y)):
        raise ValueError(
            f"Input y contains NaN, None, NaT or infinity in row {entry[0]}. Drop that row."
        )


def make_overflow_error(X: Any, y: np.ndarray, row: int, feature_names: Any) -> ValueError:
    """Return the error for a row whose values are finite, but whose loss or update is not."""
    features = conversion.to_dense(X[[row]])[0]
    column = int(np.abs(features).argmax())
    return ValueError(
        f"Learning overflowed float32 in row {row}. Its largest feature is {features[column]:.3g}, "
        f"in column {describe_column(column, feature_names)}, and its target is {y[row]:.3g}. Drop "
        "or repair the row, or rescale the data."
    )
