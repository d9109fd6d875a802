"""Migrates the state of a `ForecastCombiner` of format 2, which had other slaves and guards."""

import numpy as np

from metagrad_optax.algorithms import fixed_share
from metagrad_optax.serialization import records

# Format 2 excluded a forecaster whose mean error exceeded this multiple of the median forecaster's.
EXCLUSION_RATIO = 10.0
# The learning rate of each of its slaves, relative to the geometric mean of that slave's regrets.
OLD_LEARNING_RATES = np.tile(4.0 ** np.arange(-5, 3), 4)
# Ratios between the current statistics and those of format 2, for normally distributed errors.
MAX_OVER_MEAN_ERROR, RMS_OVER_GEOMETRIC_MEAN = 4.0, 8.0


def _convert_errors(error_sums: np.ndarray, error_counts: np.ndarray) -> records.Record:
    """Return records that exclude the same forecasters. The others get equal errors."""
    has_record = error_counts > 0
    errors = error_sums / np.where(has_record, error_counts, 1)
    ordered = np.sort(errors[has_record])
    median = ordered[(len(ordered) - 1) // 2]
    is_excluded = (errors > EXCLUSION_RATIO * median) & (median > 0)
    max_errors = MAX_OVER_MEAN_ERROR * np.where(is_excluded, errors, ordered[0])
    return {"max_errors": max_errors, "recent_errors": max_errors, "has_record": has_record}


def _convert_slave_weights(old_weights: np.ndarray, step_sizes: np.ndarray) -> np.ndarray:
    """Return the master's weights, with each old slave's on the slaves of nearest step size."""
    ratios = step_sizes[None] / OLD_LEARNING_RATES[:, None]  # Inline, mypy takes minutes on this.
    distances = np.abs(np.log(ratios))
    is_nearest = np.isclose(distances, distances.min(axis=1, keepdims=True))
    weights = old_weights @ (is_nearest / is_nearest.sum(axis=1, keepdims=True))
    return np.maximum(weights, fixed_share.MIN_WEIGHT)


def upgrade_format_2(state: records.Record) -> records.Record:
    """Return the current record. Every slave starts from the weights that the old master played."""
    slave_weights, regret_scale = np.asarray(state["slave_weights"]), state["regret"]
    round_count, memories = max(int(np.max(regret_scale["seen"])), 1), fixed_share.MEMORIES
    # A norm over a memory, in units of the old geometric mean.
    lengths = RMS_OVER_GEOMETRIC_MEAN * np.minimum(memories, round_count) ** 0.5
    master_length = RMS_OVER_GEOMETRIC_MEAN * min(fixed_share.MASTER_MEMORY, round_count) ** 0.5
    has_learned, zeros = np.any(regret_scale["seen"]), np.zeros(len(memories))
    gradient_norms = has_learned * lengths * np.exp(slave_weights @ regret_scale["log"])
    regret_norms = zeros + has_learned * master_length * np.exp(state["gradient"]["log"])
    fields = {
        "forecaster_weights": np.tile(slave_weights @ state["shares"], (len(memories), 1)),
        "gradient_norms": {"previous": zeros, "current": gradient_norms},
        "slave_weights": _convert_slave_weights(
            slave_weights, fixed_share.LEARNING_RATES / lengths
        ),
        "regret_norms": {"previous": zeros, "current": regret_norms},
        "round_count": np.asarray(round_count),
        "error_records": _convert_errors(np.asarray(state["errors"]), np.asarray(state["wakings"])),
    }
    return records.to_record(fields)
