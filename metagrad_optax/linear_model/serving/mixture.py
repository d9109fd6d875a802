"""Learns the convex combination of frozen candidates that has the lowest recent loss.

A row's loss at the coefficients a is modelled as aᵀMa, the quadratic that is exact for each
candidate and for the midpoint of each pair. For the squared loss it is exact everywhere. It needs
no derivative, and does not depend on the current coefficients.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core.numerics import matvec, replace_zeros
from metagrad_optax.core.pickling import register_state
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.serving import calibration, schedule
from metagrad_optax.linear_model.serving.schedule import Schedule

# A row is scaled down to at most this multiple of the mean loss, so that an outlier is forgotten.
MAX_LOSS_RATIO = 100.0
# For classes, the rows of the memory share this many wrong labels. Otherwise a first run of equal
# labels would justify any confidence.
WRONG_LABEL_COUNT = 3.0
# A quantile is calibrated once the memory has this many rows.
MIN_CALIBRATION_MEMORY = 4


@register_state("serving.combination")
class Combination(NamedTuple):
    """A coefficient for each candidate, and an offset that is added to the score."""

    coefficients: Any
    offset: Any

    def mix(self, candidates: Iterable[Any]) -> Any:
        """Return the weighted mean of `candidates`, without the offset."""
        return sum(self.coefficients[index] * x for index, x in enumerate(candidates))


@register_state("serving.mixture")
class CandidateMixture(NamedTuple):
    """The candidates' loss statistics and their combination.

    Attributes:
        schedule: The position in the stream.
        loss_matrix: The running mean of M.
        loss_scale: The running mean of each row's largest loss.
        current: The combination to serve now.
        frozen: The value of `current` when the candidates were frozen.
        residual_cdf: The state of `calibration`, or None if there is no quantile to calibrate.
    """

    schedule: Schedule
    loss_matrix: Any
    loss_scale: Any
    current: Combination
    frozen: Combination
    residual_cdf: Any


def init(horizon: int, candidate_count: int, calibrates: bool, dtype: Any) -> CandidateMixture:
    """Return the state that serves the first candidate."""
    zero = jnp.zeros((), dtype)
    combination = Combination(jnp.eye(candidate_count, dtype=dtype)[0], zero)
    loss_matrix = jnp.zeros((candidate_count, candidate_count), dtype)
    cdf = calibration.init(dtype) if calibrates else None
    return CandidateMixture(
        schedule.init(horizon, dtype), loss_matrix, zero, combination, combination, cdf
    )


def start_row(state: CandidateMixture) -> tuple[CandidateMixture, jax.Array, jax.Array]:
    """Apply `schedule.start_row`, and freeze the combination with the candidates."""
    new_schedule, starts_block, freezes = schedule.start_row(state.schedule)
    frozen = optax.tree.where(freezes, state.current, state.frozen)
    return state._replace(schedule=new_schedule, frozen=frozen), starts_block, freezes


def _compute_smoothed_loss(
    objective: Objective, target: jax.Array, step_size: jax.Array, scores: jax.Array
) -> jax.Array:
    loss = objective.compute_loss(scores, target)
    if not objective.loss.is_classification:
        return loss
    wrong_label = jnp.where(target > 0, target - 1, 1)
    return loss + WRONG_LABEL_COUNT * step_size * objective.compute_loss(scores, wrong_label)


def _compute_loss_matrix(
    compute_loss: Callable[[jax.Array], jax.Array], scores: jax.Array, sample_weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return one row's M, up to a constant, and the largest magnitude of a candidate's loss."""
    compute_losses = jax.vmap(jax.vmap(compute_loss))
    midpoint_losses = sample_weight * compute_losses((scores[:, None] + scores[None]) / 2)
    losses = jnp.sum(jnp.where(jnp.eye(len(scores), dtype=bool), midpoint_losses, 0), axis=0)
    excess_losses = (losses - jnp.min(losses)) / 2
    matrix = 2 * (midpoint_losses - jnp.min(losses)) - (
        excess_losses[:, None] + excess_losses[None]
    )
    return matrix, jnp.max(jnp.abs(losses))


def _improve_coefficients(coefficients: jax.Array, matrix: jax.Array) -> jax.Array:
    """Make the transfer from one candidate to another that lowers aᵀMa the most.

    One such step per row follows the minimum, since M changes little with each row.
    """
    count = len(coefficients)
    gradient = matvec(matrix, coefficients)
    diagonal = jnp.sum(jnp.where(jnp.eye(count, dtype=bool), matrix, 0), axis=0)
    slopes = jnp.maximum(gradient[:, None] - gradient[None], 0)
    curvatures = diagonal[:, None] + diagonal[None] - 2 * matrix
    available = coefficients[:, None]
    transfers = available * slopes / replace_zeros(jnp.maximum(available * curvatures, slopes))
    gains = transfers * (slopes - curvatures * transfers / 2)
    indices = jnp.arange(count * count, dtype=jnp.int32).reshape(count, count)
    best_index = jnp.min(jnp.where(gains == jnp.max(gains), indices, count * count))
    transfers = jnp.where(indices == best_index, transfers, 0)
    coefficients = jnp.maximum(coefficients + jnp.sum(transfers - transfers.T, axis=0), 0)
    return coefficients / jnp.sum(coefficients)


def update(
    state: CandidateMixture,
    objective: Objective,
    scores: jax.Array,
    target: jax.Array,
    sample_weight: jax.Array,
) -> CandidateMixture:
    """Learn from one row, after `start_row`. `scores` has an entry for each frozen candidate."""
    new_schedule, frozen = schedule.count_row(state.schedule), state.frozen
    step_size = new_schedule.get_step_size()
    compute_loss = functools.partial(_compute_smoothed_loss, objective, target, step_size)
    matrix, largest_loss = _compute_loss_matrix(compute_loss, scores + frozen.offset, sample_weight)
    limit = jnp.where(state.loss_scale > 0, MAX_LOSS_RATIO * state.loss_scale, largest_loss)
    clipped_loss, is_finite = jnp.minimum(largest_loss, limit), jnp.isfinite(4 * largest_loss)
    matrix = jnp.where(is_finite, matrix / replace_zeros(largest_loss) * clipped_loss, 0)
    loss_matrix = state.loss_matrix + step_size * (matrix - state.loss_matrix)
    loss_scale = state.loss_scale + jnp.where(
        is_finite, step_size * (clipped_loss - state.loss_scale), 0
    )
    coefficients = _improve_coefficients(
        state.current.coefficients, loss_matrix / replace_zeros(loss_scale)
    )
    cdf, offset = state.residual_cdf, state.current.offset
    if cdf is not None:
        cdf = calibration.update(cdf, target - frozen.mix(scores), sample_weight, step_size)
        quantile = calibration.compute_quantile(cdf, objective.loss_parameter)
        offset = jnp.where(new_schedule.memory >= MIN_CALIBRATION_MEMORY, quantile, 0)
    current = Combination(coefficients, offset)
    return CandidateMixture(new_schedule, loss_matrix, loss_scale, current, frozen, cdf)
