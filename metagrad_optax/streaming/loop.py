"""The compiled loop over a block of dense rows: predict, evaluate the loss, and update."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core import control_flow, introspection, trees
from metagrad_optax.streaming import compilation
from metagrad_optax.streaming.result import Carry, History, RoundLog


class Server(Protocol):
    """Predicts with other parameters than the optimizer's. Its state is `Carry.serving`."""

    def start_round(self, carry: Carry, played_params: Any, row: Any) -> tuple[Carry, Any]:
        """Return the carry with the new state, and the parameters whose loss the round logs."""

    def finish_round(
        self, config: "LoopConfig", carry: Carry, step: "Step", row: Any, next_row: Any
    ) -> Any:
        """Return the state after `row`, on which the optimizer took `step` from `carry`."""


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    """Everything that determines the loop's code. Equal configurations share a compiled loop.

    Each function takes the parameters and a row.

    Attributes:
        tx: The optimizer.
        loss_fn: Returns the loss to minimise.
        features_fn: Returns the `features` argument for `tx`, if any.
        report_fn: Returns the loss and the prediction to log, in place of `loss_fn`'s value.
        lookahead: Whether `tx` also receives `next_features`.
        record: Whether to log a `History`.
        single_kernel: Whether to compile the loop to one kernel; see `compilation`.
        server: Chooses the parameters to predict with, if they are not the optimizer's.
        prepare_fn: Also takes the state, and returns the parameters and the state for that row.
    """

    tx: optax.GradientTransformation
    loss_fn: Callable[[Any, Any], jax.Array]
    features_fn: Callable[[Any, Any], Any] | None = None
    report_fn: Callable[[Any, Any], tuple[jax.Array, jax.Array]] | None = None
    lookahead: bool = False
    record: bool = False
    single_kernel: bool = False
    server: Server | None = None
    prepare_fn: Callable[[Any, Any, Any], tuple[Any, Any]] | None = None
    # Transformations compare as tuples, whether or not they take extra arguments.
    tx_type: type = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tx_type", type(self.tx))


def init_carry(params: Any, state: Any) -> Carry:
    zeros = jax.tree.map(lambda p: jnp.zeros_like(p, trees.get_state_dtype(p)), params)
    return Carry(params, state, zeros, zeros)


def make_history_entry(params: Any, gradients: Any, state: Any) -> History:
    """Return one round's entry in a `History`."""

    def read_if_unique(read: Callable[[Any], Any], attribute: str) -> Any:
        return read(state) if len(introspection.find_states(state, attribute)) == 1 else None

    master = read_if_unique(introspection.read_master, "master")
    memories = read_if_unique(introspection.read_memories, "memories")
    return History(params, gradients, master, memories)


def add_compensated(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Return the new total and its rounding error, by Kahan summation."""
    term = jax.tree.map(lambda t, e: t.astype(e.dtype) - e, term, error)
    new_total = optax.tree.add(total, term)
    return new_total, optax.tree.sub(optax.tree.sub(new_total, total), term)


def get_entry(arrays: Any, index: Any, axis: int = 0) -> Any:
    """Return entry `index` along `axis` of each array in a pytree."""

    def get_leaf_entry(array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)

    return jax.tree.map(get_leaf_entry, arrays)


def set_entry(arrays: Any, index: Any, values: Any, axis: int = 0) -> Any:
    """Return the arrays with entry `index` along `axis` replaced by `values`."""

    def set_leaf_entry(array: jax.Array, value: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(
            array, value, index, axis, allow_negative_indices=False
        )

    return jax.tree.map(set_leaf_entry, arrays, values)


class Step(NamedTuple):
    """The parameters and the state after an update, and the loss and gradients that it used."""

    params: Any
    state: Any
    value: jax.Array
    grads: Any
    played_params: Any


def run_step(config: LoopConfig, params: Any, state: Any, row: Any, next_row: Any) -> Step:
    """Update the optimizer on one row."""
    if config.prepare_fn:
        params, state = config.prepare_fn(params, state, row)
    value, grads = jax.value_and_grad(config.loss_fn)(params, row)
    extra_args = {"value": value, "grad": grads, "value_fn": lambda p: config.loss_fn(p, row)}
    if config.features_fn:
        extra_args["features"] = config.features_fn(params, row)
        if config.lookahead:
            extra_args["next_features"] = config.features_fn(params, next_row)
    tx = optax.with_extra_args_support(config.tx)
    updates, state = tx.update(grads, state, params, **extra_args)
    return Step(optax.apply_updates(params, updates), state, value, grads, params)


def run_round(
    config: LoopConfig, carry: Carry, comparator: Any, row: Any, next_row: Any
) -> tuple[Carry, RoundLog]:
    step, serving = run_step(config, carry.params, carry.state, row, next_row), carry.serving
    new_params, state, value, grads, params = step
    if config.server:
        carry, params = config.server.start_round(carry, params, row)
        serving = config.server.finish_round(config, carry, step, row, next_row)
        value, grads = jax.value_and_grad(config.loss_fn)(params, row)

    log = RoundLog(*config.report_fn(params, row)) if config.report_fn else RoundLog(value)
    if comparator is not None:
        difference = optax.tree.sub(params, comparator)
        log = log._replace(
            comparator_losses=config.loss_fn(comparator, row),
            linear_regrets=optax.tree.sum(optax.tree.mul(difference, grads)),
        )
    if config.record:
        log = log._replace(history=make_history_entry(params, grads, carry.state))

    sums = add_compensated(carry.params_sum, carry.sum_error, carry.params)
    return Carry(new_params, state, *sums, serving), log


def run_rows(
    config: LoopConfig, carry: Carry, comparator: Any, block: Any, row_count: Any
) -> tuple[Carry, RoundLog]:
    """Run the first `row_count` rows of `block`. With lookahead, `block` must hold one more."""
    run_once = jax.jit(functools.partial(run_round, config))  # One trace gives shapes and loop.
    block_size, first_row = len(jax.tree.leaves(block)[0]), get_entry(block, 0)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, each device whose loss or update differs has its own learner. The
        # parameters are marked as varying first, or `grad` would sum the devices' gradients.
        carry = trees.match_varying_axes(carry, (carry, config.loss_fn(carry.params, first_row)))
        carry = trees.match_varying_axes(carry, run_once(carry, None, first_row, first_row)[0])

    def allocate_log(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        return trees.match_varying_axes(jnp.zeros((block_size, *leaf.shape), leaf.dtype), leaf)

    def run_index(index: jax.Array, loop_state: tuple[Carry, RoundLog]) -> tuple[Carry, RoundLog]:
        # One operation reads both rows: see `control_flow.order_after`.
        rows = get_entry(block, index), get_entry(block, index + 1)
        pair = control_flow.materialize(jax.tree.map(lambda *entries: jnp.stack(entries), *rows))
        row, next_row = get_entry(pair, 0), get_entry(pair, 1)
        new_carry, log = run_once(loop_state[0], comparator, row, next_row)
        return trees.match_varying_axes(new_carry, carry), set_entry(loop_state[1], index, log)

    logs = jax.tree.map(
        allocate_log, run_once.eval_shape(carry, comparator, first_row, first_row)[1]
    )
    return jax.lax.fori_loop(0, row_count, run_index, (carry, logs))


@functools.lru_cache(compilation.CACHE_SIZE)
def compile_loop(config: LoopConfig) -> Callable[[Carry, Any, Any, Any], tuple[Carry, RoundLog]]:
    """Return `run_rows`, jitted for one configuration."""
    return compilation.jit(functools.partial(run_rows, config), single_kernel=config.single_kernel)
