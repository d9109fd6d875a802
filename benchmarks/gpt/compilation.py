"""Ahead-of-time compilation of a step, with its cost in time and memory."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class CompiledStep(NamedTuple):
    """`run(carry, ...)` donates `carry` and returns the next one.

    `peak_bytes` counts the arguments, results and temporaries in XLA's memory analysis. Unlike the
    allocator's peak, it does not depend on what the process ran before.
    """

    run: Callable[..., Any]
    compile_seconds: float
    peak_bytes: int


def compile_step(step: Callable[..., Any], *args: Any) -> CompiledStep:
    """Trace, lower and compile `step` for `args`, with the first argument donated."""
    start_time = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
    compile_seconds = time.perf_counter() - start_time
    memory: Any = compiled.memory_analysis()
    peak_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak_bytes += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return CompiledStep(compiled, compile_seconds, peak_bytes)


def init_carry(tx: optax.GradientTransformation, params: optax.Params) -> tuple[Any, Any]:
    """Return the parameters and the initial state, each leaf in a buffer that can be donated."""
    # Prodigy's state holds the parameters themselves.
    return jax.tree.map(jnp.copy, (params, tx.init(params)))


def apply_gradients(
    tx: optax.GradientTransformation, carry: tuple[Any, Any], gradients: optax.Updates
) -> tuple[Any, Any]:
    """Return the parameters and the state after one optimizer step."""
    params, state = carry
    updates, state = tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state
