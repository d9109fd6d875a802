"""Weights for sleeping experts, here forecasters, among which the best may change over time.

Each slave is a multiplicative update with fixed share, with its own memory, learning rate and share
rate. The master weighs the slaves. Every learner divides its steps by the norm of its own gradients
within its memory, so a round counts in proportion to the size of its gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms import screening
from metagrad_optax.core import master
from metagrad_optax.core.numerics import replace_zeros

# There is a slave for each combination of a memory in rounds, a learning rate, and a share rate,
# which is about the number of changes of the best forecaster per memory.
MEMORIES, LEARNING_RATES, SHARE_RATES = (
    grid.ravel() for grid in np.meshgrid(8 ** np.arange(1, 5), 4.0 ** np.arange(4), [1e-6, 0.3])
)
MASTER_MEMORY, MASTER_SHARE_RATE = 1024, 0.3
# The master's rates for two slaves differ by at most this factor.
MAX_RATE_RATIO = 10.0
# A target is clipped to this many spreads from the prediction. Beyond that it may be an outlier,
# and the weights can change only a small part of the loss.
MAX_TARGET_SPREADS = 8.0
# A weight that underflowed to 0 could never recover.
MIN_WEIGHT = 1e-100

LossFunction = Callable[[jax.Array, jax.Array], jax.Array]


class WindowNorm(NamedTuple):
    """The Euclidean norms of the values in the current block of rounds and in the previous one.

    Unlike an exponential average, it forgets a value of any size within two blocks.
    """

    previous: jax.Array
    current: jax.Array

    def add_value(self, value: jax.Array, starts_block: jax.Array) -> "WindowNorm":
        previous = jnp.where(starts_block, self.current, self.previous)
        return WindowNorm(previous, jnp.hypot(jnp.where(starts_block, 0, self.current), value))

    def compute_total(self) -> jax.Array:
        return jnp.hypot(self.previous, self.current)


class FixedShareState(NamedTuple):
    """The state of the slaves and the master.

    Attributes:
        forecaster_weights: Each slave's weight on each forecaster.
        gradient_norms: For each slave, the norm of its loss's derivatives times the spreads.
        slave_weights: The master's weight on each slave, before the tilt.
        regret_norms: For each slave, the norm of the master's regrets against it.
        round_count: The number of rounds whose active forecasts differed.
        error_records: Each forecaster's largest errors, for `screening`.
    """

    forecaster_weights: jax.Array
    gradient_norms: WindowNorm
    slave_weights: jax.Array
    regret_norms: WindowNorm
    round_count: jax.Array
    error_records: screening.ErrorRecords


def init(forecaster_count: int) -> FixedShareState:
    """Return the state with uniform weights."""
    slave_count = len(MEMORIES)
    norms = WindowNorm(jnp.zeros(slave_count), jnp.zeros(slave_count))
    return FixedShareState(
        forecaster_weights=jnp.full((slave_count, forecaster_count), 1 / forecaster_count),
        gradient_norms=norms,
        slave_weights=jnp.full(slave_count, 1 / slave_count),
        regret_norms=norms,
        round_count=jnp.zeros((), int),
        error_records=screening.init(forecaster_count),
    )


def _normalize_rows(weights: jax.Array, is_active: jax.Array) -> jax.Array:
    weights = jnp.where(is_active[None], weights, 0)
    return weights / jnp.sum(weights, axis=1, keepdims=True)


def _compute_master_rates(regret_norms: WindowNorm) -> tuple[jax.Array, jax.Array]:
    """Return the master's rate for each slave, times the largest norm; and that norm."""
    norms = regret_norms.compute_total()
    max_norm = replace_zeros(jnp.max(norms))
    return 1 / jnp.maximum(norms / max_norm, 1 / MAX_RATE_RATIO), max_norm


def _mix_slaves(state: FixedShareState, values: jax.Array) -> jax.Array:
    """Return the master's mean of `values`, which has an entry or a row for each slave."""
    rates, _ = _compute_master_rates(state.regret_norms)
    return master.mix_points(master.tilt(state.slave_weights, rates), values.T)


def _center_forecasts(forecasts: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the forecasts of non-zero weight minus one of them, and that one.

    A large common offset then costs no accuracy, and equal forecasts give exactly their value.
    """
    offset = forecasts[jnp.argmax(weights)]
    return jnp.where(weights > 0, forecasts - offset, 0), offset


def predict(state: FixedShareState, forecasts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the weights, which are 0 for NaN and excluded forecasts, and the prediction."""
    is_active = screening.find_active(state.error_records, forecasts)
    weights = _mix_slaves(state, _normalize_rows(state.forecaster_weights, is_active))
    differences, offset = _center_forecasts(forecasts, weights)
    return weights, offset + jnp.sum(weights * differences)


def _update_master(state: FixedShareState, regrets: jax.Array) -> FixedShareState:
    """Update the master. Its rates include this round's regrets, so no advantage exceeds 1."""
    norms = state.regret_norms.add_value(regrets, state.round_count % MASTER_MEMORY == 0)
    rates, max_norm = _compute_master_rates(norms)
    regrets = regrets / max_norm
    weights = master.update_weights(state.slave_weights, rates * regrets, penalised=False)
    share = MASTER_SHARE_RATE * jnp.max(regrets**2)
    weights = master.apply_fixed_share(weights, 1 / len(weights), share)
    return state._replace(slave_weights=weights, regret_norms=norms)


def _step_towards_target(
    weights: jax.Array, forecasts: jax.Array, target: jax.Array, max_steps: jax.Array
) -> jax.Array:
    """Return each slave's weights after a multiplicative step that does not pass the target.

    A step of size s moves the prediction by s times the weighted variance of the forecasts.
    """
    predictions = jnp.sum(weights * forecasts[None], axis=1)
    deviations = forecasts[None] - predictions[:, None]
    variances = jnp.sum(weights * deviations**2, axis=1)
    steps = jnp.clip((target - predictions) / replace_zeros(variances), -max_steps, max_steps)
    return weights * jnp.maximum(1 + steps[:, None] * deviations, 0)


def _learn_round(
    loss_fn: LossFunction,
    state: FixedShareState,
    forecasts: jax.Array,
    target: jax.Array,
    is_active: jax.Array,
) -> FixedShareState:
    """Redistribute the active forecasters' weight among them. The others keep theirs."""
    spread = screening.compute_spread(forecasts, is_active)
    forecasts, offset = _center_forecasts(forecasts, is_active)
    weights = _normalize_rows(state.forecaster_weights, is_active)
    slave_predictions = jnp.sum(weights * forecasts[None], axis=1)
    prediction = _mix_slaves(state, slave_predictions)
    max_error = MAX_TARGET_SPREADS * spread
    target = jnp.clip(target - offset, prediction - max_error, prediction + max_error)
    differentiate = jax.vmap(jax.grad(loss_fn), (0, None))

    gradients = jnp.abs(differentiate(slave_predictions, target)) * spread
    norms = state.gradient_norms.add_value(gradients, state.round_count % MEMORIES == 0)
    totals = replace_zeros(norms.compute_total())
    # The fraction of the squared norm that is due to this round.
    fractions = jnp.minimum(gradients / totals, 1)[:, None] ** 2
    # The rate has fallen by the factor √(1 − fraction), and so do the steps of earlier rounds.
    weights = _normalize_rows(weights ** jnp.sqrt(1 - fractions), is_active)
    derivatives = differentiate(jnp.sum(weights * forecasts[None], axis=1), target)
    max_steps = jnp.abs(derivatives) * spread / totals * LEARNING_RATES
    unit = replace_zeros(spread)
    weights = _step_towards_target(weights, forecasts / unit, target / unit, max_steps)
    weights = master.apply_fixed_share(
        _normalize_rows(weights, is_active),
        1 / jnp.sum(is_active),
        SHARE_RATES[:, None] * fractions,
    )
    active_mass = jnp.sum(state.forecaster_weights, axis=1, where=is_active[None], keepdims=True)
    weights = jnp.maximum(active_mass * weights, MIN_WEIGHT)

    regrets = jax.grad(loss_fn)(prediction, target) * (prediction - slave_predictions)
    learned = _update_master(state, regrets)._replace(
        forecaster_weights=jnp.where(is_active[None], weights, state.forecaster_weights),
        gradient_norms=norms,
        round_count=state.round_count + 1,
    )
    return jax.tree.map(lambda new, old: jnp.where(spread > 0, new, old), learned, state)


def update(
    loss_fn: LossFunction, state: FixedShareState, forecasts: jax.Array, target: jax.Array
) -> FixedShareState:
    """Learn one round, in which a NaN forecast marks a sleeping forecaster.

    The round's own errors are recorded first, so a faulty forecast never enters the norms.
    """
    records = screening.update(state.error_records, forecasts, target)
    is_active = screening.find_active(records, forecasts)
    state = state._replace(error_records=records)
    return _learn_round(loss_fn, state, forecasts, target, is_active)
