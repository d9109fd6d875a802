"""Runs one series with no help from the host, so that it can be batched and sharded.

A row's update takes the next row's features. So each row first completes the update of the pending
row, which gives the parameters to predict with. Only a row to learn then keeps that update, and
becomes the pending row. Skipped rows and the ends of calls therefore leave no trace.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.linear_model.objective import Example
from metagrad_optax.panel.result import SeriesState
from metagrad_optax.streaming import loop
from metagrad_optax.streaming.result import Carry


class SeriesLog(NamedTuple):
    """The fields of `PanelResult` that describe one call."""

    losses: Any
    predictions: Any
    failed_rows: Any


class SeriesConfig(NamedTuple):
    """Everything that determines the code for a series.

    Attributes:
        loop_config: The configuration that `run_linear` would use.
        keeps_unlabeled_rows: Whether a row with a missing target is a round, with a sample weight
            of 0. That keeps the blocks of a horizon aligned with the rows.
        min_target: The smallest valid target.
    """

    loop_config: loop.LoopConfig
    keeps_unlabeled_rows: bool
    min_target: float


def init_state(carry: Carry) -> SeriesState:
    """Return the state of a series with no rows."""
    zero = jnp.zeros((), carry.params.dtype)
    row = jnp.zeros(carry.params.shape[-1], zero.dtype), zero, zero
    return SeriesState(carry, row, jnp.zeros((), jnp.int32), carry.get_served_params())


def _run_row(
    config: loop.LoopConfig, state: SeriesState, row: Example, is_round: jax.Array
) -> tuple[SeriesState, Any]:
    """Return the state; and the loss, the scores, and whether the pending update was finite."""
    updated, _ = loop.run_round(config, state.carry, None, state.pending_row, row)
    has_pending_row = state.round_count > 0

    def get_round_params(carry: Carry) -> jax.Array:
        if config.server is None:
            return carry.params
        return config.server.start_round(carry, carry.params, row)[1]

    assert config.report_fn is not None
    params = jnp.where(has_pending_row, get_round_params(updated), state.carry.params)
    served_params = jnp.where(has_pending_row, updated.get_served_params(), state.params)
    is_finite = jnp.all(jnp.isfinite(served_params))
    state = SeriesState(
        carry=optax.tree.where(is_round & has_pending_row, updated, state.carry),
        pending_row=optax.tree.where(is_round, row, state.pending_row),
        round_count=state.round_count + is_round,
        params=served_params,
    )
    return state, (*config.report_fn(params, row), is_finite)


def _find_failed_row(
    is_invalid: jax.Array, is_round: jax.Array, is_update_finite: jax.Array
) -> jax.Array:
    """Return the first row that is invalid or whose update is not finite, or else the row count.

    An update shows only in the rows after its own, of which the last argument has one more.
    """
    indices = jnp.arange(len(is_round), dtype=jnp.int32)
    first_invalid = jnp.min(indices, where=is_invalid, initial=len(indices))
    is_earlier_round = is_round & (indices < jnp.argmin(is_update_finite))
    pending_index = jnp.max(indices, where=is_earlier_round, initial=0)
    return jnp.where(
        is_update_finite.all(), first_invalid, jnp.minimum(first_invalid, pending_index)
    )


def run_series(
    config: SeriesConfig, initial: SeriesState, rows: Example
) -> tuple[SeriesState, SeriesLog]:
    """Run the rows of one series, in which NaN marks a missing value."""
    X, y, sample_weight = rows
    has_features, has_target = jnp.isfinite(X).all(axis=1), ~jnp.isnan(y)
    has_valid_target = jnp.isfinite(y) & (y >= config.min_target)
    is_valid = has_features & has_valid_target & jnp.isfinite(sample_weight) & (sample_weight >= 0)
    is_round = has_features & ~has_target & config.keeps_unlabeled_rows | is_valid
    rows = (
        jnp.where(has_features[:, None], X, 0),
        jnp.where(is_valid, y, 0),
        jnp.where(is_valid, sample_weight, 0),
    )
    # A last row of zeros completes the last update, as in `run_linear`.
    inputs = jax.tree.map(
        lambda x: jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1)), (rows, is_round)
    )
    state, (losses, scores, is_update_finite) = jax.lax.scan(
        lambda state, entry: _run_row(config.loop_config, state, *entry), initial, inputs
    )
    losses, scores = losses[:-1], scores[:-1]

    is_invalid = has_target & ~(is_valid & jnp.isfinite(losses))
    # An update that only served to predict a row was discarded.
    is_update_finite |= jnp.append(has_features & ~is_round, False)
    failed_row = _find_failed_row(is_invalid, is_round, is_update_finite)
    has_failed, is_before_failure = failed_row < len(y), jnp.arange(len(y)) < failed_row
    has_scores = jnp.expand_dims(is_before_failure & has_features, range(1, scores.ndim))
    log = SeriesLog(
        losses=jnp.where(is_before_failure & has_target, losses, jnp.nan),
        predictions=jnp.where(has_scores, scores, jnp.nan),
        failed_rows=jnp.where(has_failed, failed_row, -1),
    )
    return optax.tree.where(has_failed, initial, state), log
