"""Maps `run_series` over the series of a panel, on one device or on each device of a mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.panel import series
from metagrad_optax.streaming import compilation

# A CPU runs batches of series whose states have about this many elements, which stay in its cache.
CPU_BATCH_ELEMENTS = 2**15


def select_mesh(mesh: Any, *arrays: Any) -> Any:
    """Return `mesh`, or else the mesh of one of `arrays` or of `jax.set_mesh`, or else None."""
    if mesh is not None:
        if not isinstance(mesh, jax.sharding.Mesh):
            raise TypeError(f"`mesh` must be a `jax.sharding.Mesh` or None, got {mesh!r}.")
        return mesh
    for array in arrays:
        if isinstance(sharding := getattr(array, "sharding", None), jax.NamedSharding):
            return sharding.mesh
    return None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()


def repeat_state(state: Any, series_count: int) -> Any:
    """Return `state` for each series, as views on the host. NumPy cannot hold a PRNG key."""

    def repeat_leaf(leaf: Any) -> Any:
        is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return (jnp if is_key else np).broadcast_to(leaf, (series_count, *np.shape(leaf)))

    return jax.tree.map(repeat_leaf, state)


def _pad_series(array: Any, series_count: int) -> Any:
    """Return `array` with its last series repeated up to `series_count`."""
    if len(array) == series_count:
        return array
    return array[np.minimum(np.arange(series_count), len(array) - 1)]


def _map_in_batches(function: Callable[..., Any], state: Any, rows: Any) -> Any:
    """Return `vmap(function)(state, rows)`, computed in equal batches that share one program."""
    series_count = len(rows[0])
    batch_count = math.ceil(sum(x.size for x in jax.tree.leaves(state)) / CPU_BATCH_ELEMENTS)
    batch_size = math.ceil(series_count / batch_count)
    padded_count = batch_size * math.ceil(series_count / batch_size)
    inputs = jax.tree.map(lambda x: _pad_series(x, padded_count), (state, rows))
    outputs = jax.lax.map(lambda entry: function(*entry), inputs, batch_size=batch_size)
    return jax.tree.map(lambda x: x[:series_count], outputs)


@functools.lru_cache(compilation.CACHE_SIZE)
def compile_panel(config: series.SeriesConfig, mesh: Any, is_cpu: bool) -> Any:
    """Return the jitted function of every series' state and rows."""
    run_series = functools.partial(series.run_series, config)
    run: Any = functools.partial(_map_in_batches, run_series) if is_cpu else jax.vmap(run_series)
    if mesh is not None:
        # With `vmap` alone, the devices would have to agree on when each inner loop ends.
        spec = jax.P(mesh.axis_names)
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(run)


def _split_series(array: Any, mesh: Any) -> jax.Array:
    """Return `array` split over `mesh`. Of a host array, each host reads only its own series."""
    sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    if isinstance(array, jax.Array):
        if not array.is_fully_addressable or sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def run_all_series(config: series.SeriesConfig, state: Any, rows: Any, mesh: Any) -> Any:
    """Return each series' new state and log. Call it outside `jax.set_mesh`."""
    if mesh is None:
        state, rows = jax.device_put((state, rows))
        is_cpu = next(iter(rows[0].devices())).platform == "cpu"
        return compile_panel(config, None, is_cpu)(state, rows)
    series_count = len(rows[0])
    if series_count % mesh.size == 0:
        inputs = jax.tree.map(lambda array: _split_series(array, mesh), (state, rows))
        return compile_panel(config, mesh, mesh.devices.flat[0].platform == "cpu")(*inputs)
    padded_count = mesh.size * math.ceil(series_count / mesh.size)
    if mesh.is_multi_process:
        raise ValueError(
            f"On several hosts, the number of series must be a multiple of the mesh's {mesh.size} "
            f"devices, got {series_count}. Append series of NaN up to {padded_count}."
        )
    # JAX cannot shard an axis unevenly, so the outputs are gathered.
    state, rows = jax.tree.map(lambda x: _pad_series(np.asarray(x), padded_count), (state, rows))
    outputs = run_all_series(config, state, rows, mesh)
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x)[:series_count]), outputs)
