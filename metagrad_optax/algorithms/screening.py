"""Excludes a forecast that only its forecaster's own past errors can explain.

The *reference* is the forecaster whose largest error is smallest. If another forecast is much
farther from the reference's than that error, one of the two is wrong by about that distance. If the
other forecaster has had much larger errors, it is excluded from the round.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A forecast is excluded if its distance and its forecaster's largest error both exceed the
# reference's largest error by this factor.
MAX_ERROR_RATIO = 4.0
# If the smallest of them grows by this factor in one round, the last reliable forecaster has had a
# fault. Earlier faults are then forgotten, so that there is a reliable reference again.
RESET_RATIO = MAX_ERROR_RATIO**2
# After a fault of all forecasters at once, only recent errors show which have recovered. Their
# maximum decays by this factor per round. It varies more by chance, and so needs a larger ratio.
RECENT_DECAY, MAX_RECENT_ERROR_RATIO = 0.5, 64.0


class ErrorRecords(NamedTuple):
    """Each forecaster's largest absolute error.

    Attributes:
        max_errors: The maximum over all rounds since the last reset.
        recent_errors: The maximum after decay by `RECENT_DECAY` per round.
        has_record: Whether the forecaster was awake in a round whose forecasts differed.
    """

    max_errors: jax.Array
    recent_errors: jax.Array
    has_record: jax.Array


def init(forecaster_count: int) -> ErrorRecords:
    zeros = jnp.zeros(forecaster_count)
    return ErrorRecords(zeros, zeros, jnp.zeros(forecaster_count, bool))


def compute_spread(forecasts: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the highest minus the lowest of the forecasts that `mask` selects."""
    highest = jnp.max(forecasts, where=mask, initial=-jnp.inf)
    return highest - jnp.min(forecasts, where=mask, initial=jnp.inf)


def update(records: ErrorRecords, forecasts: jax.Array, target: jax.Array) -> ErrorRecords:
    """Record one round's errors, up to the spread: all forecasters share any error beyond it."""
    is_awake = ~jnp.isnan(forecasts)
    spread = compute_spread(forecasts, is_awake)
    errors = jnp.minimum(jnp.abs(forecasts - target), spread)
    max_errors = jnp.maximum(records.max_errors, errors)
    old_minimum, new_minimum = (
        jnp.min(x, where=is_awake & records.has_record, initial=jnp.inf)
        for x in (records.max_errors, max_errors)
    )
    is_reset = new_minimum > RESET_RATIO * old_minimum
    # One error may be tiny by chance, so a reset keeps recent ones that are far below the fault.
    kept_errors = jnp.maximum(jnp.minimum(records.recent_errors, spread / RESET_RATIO), old_minimum)
    updated = ErrorRecords(
        max_errors=jnp.where(is_reset, jnp.maximum(kept_errors, errors), max_errors),
        recent_errors=jnp.maximum(RECENT_DECAY * records.recent_errors, errors),
        has_record=jnp.ones_like(is_awake),
    )
    is_recorded = is_awake & (spread > 0)
    return jax.tree.map(lambda new, old: jnp.where(is_recorded, new, old), updated, records)


def _compare_with_reference(
    errors: jax.Array, max_ratio: float, forecasts: jax.Array, is_candidate: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the mask of the candidates to exclude, and each distance from the reference."""
    reference = jnp.argmin(jnp.where(is_candidate, errors, jnp.inf))
    distances = jnp.abs(forecasts - forecasts[reference])
    exceeds_limit = jnp.minimum(errors, distances) > max_ratio * errors[reference]
    return is_candidate & exceeds_limit, distances


def find_active(records: ErrorRecords, forecasts: jax.Array) -> jax.Array:
    """Return the mask of the forecasts that are neither NaN nor excluded. It is never empty."""
    is_active = ~jnp.isnan(forecasts)
    is_excluded, distances = _compare_with_reference(
        records.recent_errors, MAX_RECENT_ERROR_RATIO, forecasts, is_active & records.has_record
    )
    # Recent errors do not explain a distance that far exceeds them.
    is_active &= ~(is_excluded & (distances <= MAX_ERROR_RATIO * records.recent_errors))
    is_excluded, _ = _compare_with_reference(
        records.max_errors, MAX_ERROR_RATIO, forecasts, is_active & records.has_record
    )
    return is_active & ~is_excluded
