"""Runs `algorithms.fixed_share` over host arrays, in float64 on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.algorithms import fixed_share
from metagrad_optax.algorithms.fixed_share import FixedShareState
from metagrad_optax.streaming import batching, compilation

# The maximum number of rows per call to the compiled loop.
BLOCK_SIZE = 256

# A function of the prediction, the target and the loss's parameter.
LossFunction = Callable[[jax.Array, jax.Array, Any], jax.Array]


class CombinerLog(NamedTuple):
    """The weights, the prediction and the loss of each round."""

    weights: np.ndarray
    predictions: np.ndarray
    losses: np.ndarray


@functools.lru_cache(compilation.CACHE_SIZE)
def init_state(forecaster_count: int) -> FixedShareState:
    """Return the initial state as host arrays."""
    program = compilation.jit_on_cpu(lambda: fixed_share.init(forecaster_count), float64=True)
    return jax.device_get(program())


@functools.lru_cache(compilation.CACHE_SIZE)
def _compile_loop(loss_fn: LossFunction | None, forecaster_count: int) -> Callable[..., Any]:
    """Return the jitted loop. It takes and returns one array of rows, to keep calls cheap."""

    def run_block(state: FixedShareState, block: jax.Array, row_count: Any, parameter: Any) -> Any:
        def compute_loss(prediction: jax.Array, target: jax.Array) -> jax.Array:
            return loss_fn(prediction, target, parameter) if loss_fn else jnp.zeros(())

        def run_index(index: jax.Array, loop_state: tuple) -> tuple:
            (state, log), forecasts, target = loop_state, block[index, :-1], block[index, -1]
            weights, prediction = fixed_share.predict(state, forecasts)
            loss = compute_loss(prediction, target)
            if loss_fn:
                state = fixed_share.update(compute_loss, state, forecasts, target)
            return state, log.at[index].set(jnp.append(weights, jnp.stack([prediction, loss])))

        log = jnp.zeros((BLOCK_SIZE, forecaster_count + 2))
        state, log = jax.lax.fori_loop(0, row_count, run_index, (state, log))
        return state if loss_fn else None, log

    return compilation.jit_on_cpu(run_block, float64=True)


def run_rows(
    state: FixedShareState,
    forecasts: np.ndarray,
    targets: np.ndarray,
    loss_fn: LossFunction | None,
    loss_parameter: float = 0.0,
) -> tuple[FixedShareState, CombinerLog]:
    """Predict each row and, given `loss_fn`, then learn it. Return the new state and the log."""
    rows, forecaster_count = np.column_stack([forecasts, targets]), forecasts.shape[1]
    program = _compile_loop(loss_fn, forecaster_count)
    log = np.empty((len(rows), forecaster_count + 2))
    for start in range(0, len(rows), BLOCK_SIZE):
        block = rows[start : start + BLOCK_SIZE]
        padded = batching.pad_rows(block, BLOCK_SIZE, float)
        new_state, block_log = program(state, padded, len(block), loss_parameter)
        state = new_state or state
        log[start : start + BLOCK_SIZE] = np.asarray(block_log)[: len(block)]
    return jax.tree.map(np.asarray, state), CombinerLog(log[:, :-2], log[:, -2], log[:, -1])


def predict_rows(state: FixedShareState, forecasts: np.ndarray) -> CombinerLog:
    """Return the weights and the prediction of each row, as if it were the next round."""
    return run_rows(state, forecasts, np.zeros(len(forecasts)), None)[1]


def compute_next_weights(state: FixedShareState) -> np.ndarray:
    """Return the weights for a round in which each forecaster repeats its recent error."""
    return predict_rows(state, np.array([state.error_records.recent_errors])).weights[0]
