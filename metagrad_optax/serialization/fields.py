"""The state fields that have been renamed, moved or split since a released format."""

from typing import Any

import numpy as np

from metagrad_optax.core import pickling
from metagrad_optax.preconditioners.padding import get_padded_size

# State identifier: {released field name: current name}. The name "a.b" moves the value to field b
# of the state's field a. Entries apply in order, so a field that is renamed again only needs a
# further entry. A released name must not be reused in the same state.
RENAMED_FIELDS = {
    "wrapper": {
        "shared": "learner.global_state",
        "table_columns": "learner.table_columns",
        "estimates": "learner.gradient_statistics",
        "prior_width": "learner.prior_width",
    },
    "curvature": {"sketch_fill": "sketch_row_count"},
    "ogd": {"rounds_seen": "round_count", "longest_gradient": "max_gradient_norm"},
    "squint": {"reach": "regret_range"},
    "published.controller": {
        "reach": "regret_range",
        "reach_sum": "range_sum",
        "reach_ratios": "range_ratio_sum",
        "epoch_reach": "epoch_range",
    },
    "metagrad.flat": {
        "shared": "global_state",
        "part": "leaf_state",
        "outward": "constraint_normal",
    },
    "metagrad.global": {
        "usual": "loss_statistics",
        "first_radius": "initial_radius",
        "from_zero": "started_at_zero",
        "largest_unit": "max_feature_scale",
        "forgetting": "forgetting_rates",
    },
    "metagrad.leaf": {"scales": "scaling", "estimates": "gradient_statistics"},
    "metagrad.loss_statistics": {
        "rounds_learned": "round_count",
        "usual_slope": "gradient_rms",
        "usual_loss": "mean_loss",
        "usual_distance": "mean_distance",
    },
    "metagrad.mixture": {"regret_squares": "squared_regret_sums"},
    "metagrad.scaling": {
        "usual_sizes": "value_rms",
        "signed_counts": "packed_counters",
        "units": "feature_scales",
    },
    "metagrad.gradient_statistics": {
        "largest_sizes": "max_magnitudes",
        "releases": "floor_reductions",
    },
    "metagrad.coupled": {"steady": "stationary", "drifting": "kalman_covariance"},
}


def rename_fields(identifier: str | None, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved `fields` of the state `identifier` under their current names."""
    fields = dict(fields)
    for old_name, new_name in RENAMED_FIELDS.get(identifier or "", {}).items():
        parent, _, child = new_name.partition(".")
        if old_name not in fields:
            continue
        if not child:
            fields[parent] = fields.pop(old_name)
        elif isinstance(siblings := fields.get(parent, {}), dict):  # Otherwise it is damaged.
            fields[parent] = siblings | {child: fields.pop(old_name)}
    return fields


def convert_fields(record: dict[str, Any], like: Any) -> dict[str, Any]:
    """Returns the `record` of a state like `like`, with its fields in their current form."""
    identifier = pickling.get_identifier(like)
    record = rename_fields(identifier, record)
    if identifier == "metagrad.leaf" and "slave_lines" in record:
        return record | {"slave_lines": _split_stack(record["slave_lines"], item_ndim=1)}
    if identifier == "curvature" and "factors" in record and isinstance(like.factors, tuple):
        factors = record["factors"]
        factors = factors if like.sketch_basis.ndim else _pad_matrices(factors)
        return record | {"factors": _split_stack(factors, item_ndim=2)}
    if identifier == "metagrad.coupled" and "kalman_covariance" in record:
        return record | {"kalman_covariance": _pad_matrices(record["kalman_covariance"])}
    return record


def _pad_matrices(array: Any) -> Any:
    """Returns a square matrix, or a stack, at the size that `padding` gives."""
    shape = np.shape(array)
    if len(shape) < 2 or shape[-2] != shape[-1] or get_padded_size(shape[-1]) == shape[-1]:
        return array
    return pad_with_identity(array, get_padded_size(shape[-1]))


def pad_with_identity(array: Any, size: int) -> np.ndarray:
    """Returns a square matrix, or each one of a stack, as the first block of an identity matrix."""
    *stack_shape, row_count, column_count = np.shape(array)
    padded = np.tile(np.eye(size), (*stack_shape, 1, 1))
    padded[..., :row_count, :column_count] = array
    return padded


def _split_stack(array: Any, item_ndim: int) -> Any:
    """Returns the record of nested tuples that holds the items of `array`, if it is a stack."""
    if np.ndim(array) <= item_ndim:
        return array
    return {str(index): _split_stack(item, item_ndim) for index, item in enumerate(array)}
