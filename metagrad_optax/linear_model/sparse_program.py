"""Compiles `sparse_loop` with all but the table packed into one array, and calls it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.linear_model import sparse_loop
from metagrad_optax.linear_model.losses import Loss
from metagrad_optax.linear_model.objective import Objective
from metagrad_optax.linear_model.packing import PackedLayout
from metagrad_optax.linear_model.sparse_loop import SparseBlock
from metagrad_optax.linear_model.sparse_rows import BlockCapacity, SparseRows
from metagrad_optax.streaming import compilation
from metagrad_optax.streaming.result import RoundLog


class StateConfig(NamedTuple):
    """What determines the layout of the global state."""

    track: bool
    dtype: np.dtype


class BlockResult(NamedTuple):
    """The cells and the packed global state after the rows that `log` covers."""

    cells: np.ndarray
    packed_state: np.ndarray
    log: RoundLog
    is_finite: bool


class _Outputs(NamedTuple):
    packed_state: Any
    row_count: Any
    losses: Any
    scores: Any
    nan_indicator: Any


@functools.cache
def init_global_state(config: StateConfig) -> tuple[PackedLayout, np.ndarray]:
    """Return the layout of the global state, and the initial state in it."""
    state = jax.device_get(compilation.jit_on_cpu(lambda: sparse_loop.init_global_state(*config))())
    layout = PackedLayout(state)
    return layout, layout.pack_on_host(state)


@functools.lru_cache(compilation.CACHE_SIZE)
def _make_layouts(
    config: StateConfig, capacity: BlockCapacity, output_shape: tuple[int, ...]
) -> tuple[PackedLayout, PackedLayout]:
    """Return the layout of the inputs, a packed state and a block, and that of `_Outputs`."""

    def make_spec(*shape: int, dtype: Any = config.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    row_count, entry_count = capacity.row_count, capacity.entry_count + capacity.widths[-1]
    packed_state = make_spec(init_global_state(config)[0].size, dtype=np.float32)
    block = SparseBlock(
        row_count=make_spec(dtype=np.int32),
        row_starts=make_spec(row_count + 1, dtype=np.int32),
        slots=make_spec(entry_count, dtype=np.int32),
        values=make_spec(entry_count),
        decays=make_spec(entry_count),
        targets=make_spec(row_count),
        sample_weights=make_spec(row_count),
        objective_scalars=make_spec(3),
    )
    scores = make_spec(row_count, *output_shape)
    outputs = _Outputs(packed_state, block.row_count, block.targets, scores, make_spec())
    return PackedLayout((packed_state, block)), PackedLayout(outputs)


@functools.lru_cache(compilation.CACHE_SIZE)
def compile_loop(
    config: StateConfig,
    capacity: BlockCapacity,
    output_shape: tuple[int, ...],
    loss: Loss,
    fit_intercept: bool,
) -> Callable[..., Any]:
    """Return a function from the table and the packed inputs to the table and packed `_Outputs`."""
    input_layout, output_layout = _make_layouts(config, capacity, output_shape)
    state_layout = init_global_state(config)[0]

    def run_block(fuse: compilation.Decorator, table: jax.Array, inputs: jax.Array) -> tuple:
        packed_state, block = input_layout.unpack(inputs)
        state = state_layout.unpack(packed_state)
        row_count, table, state, (losses, scores) = sparse_loop.run_block(
            loss, fit_intercept, capacity.widths, fuse, table, state, block
        )
        checked = table, losses, state.coefficient_sum, state.sum_error
        nan_indicator = sum(jnp.sum(0 * array) for array in checked)
        outputs = _Outputs(state_layout.pack(state), row_count, losses, scores, nan_indicator)
        return output_layout.pack(outputs), table

    if len(capacity.widths) == 1:
        return compilation.jit_on_cpu(functools.partial(run_block, lambda f: f), single_kernel=True)
    return compilation.jit_kernels_on_cpu(lambda fuse: functools.partial(run_block, fuse))


def run_block(
    config: StateConfig,
    capacity: BlockCapacity,
    fit_intercept: bool,
    objective: Objective,
    state: tuple[np.ndarray, np.ndarray],
    rows: SparseRows,
    penalties: np.ndarray,
) -> BlockResult:
    """Learn `rows`, up to any that calls for a restart. `state` is the cells and packed state."""
    cells, packed_state = state
    output_shape = cells.shape[1:-1]
    input_layout, output_layout = _make_layouts(config, capacity, output_shape)
    inputs, (state_field, fields) = np.zeros(input_layout.size, np.float32), input_layout.fields
    inputs[state_field.span] = packed_state
    block = SparseBlock(
        row_count=[len(rows.targets)],
        row_starts=rows.row_starts,
        slots=rows.slots,
        values=rows.values,
        decays=penalties,
        targets=rows.targets,
        sample_weights=rows.sample_weights,
        objective_scalars=objective.get_scalars(),
    )
    for field, values in zip(fields, block, strict=True):
        inputs[field.span].view(field.dtype)[: len(values)] = values

    program = compile_loop(config, capacity, output_shape, objective.loss, fit_intercept)
    packed, cells = map(np.asarray, program(cells, inputs))
    outputs = _Outputs(*(field.view(packed) for field in output_layout.fields))
    row_count = int(outputs.row_count)
    log = RoundLog(outputs.losses[:row_count].copy(), outputs.scores[:row_count].copy())
    return BlockResult(cells, outputs.packed_state, log, not outputs.nan_indicator)
