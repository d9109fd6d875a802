"""Pytree utilities: dtypes, shape checks, sharding and flattening."""

import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core import pickling


def get_state_dtype(tree: Any) -> np.dtype:
    """Returns the widest dtype among the leaves, and at least float32."""
    dtypes = [jnp.result_type(leaf) for leaf in jax.tree.leaves(tree)]
    for dtype in dtypes:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"`params` must hold real floating-point arrays, got dtype {dtype}. "
                "Cast those leaves to float32, or exclude them with `optax.masked`."
            )
    return max([np.dtype("float32"), *dtypes], key=lambda dtype: dtype.itemsize)


def filter_modules(params: Any) -> Any:
    """Returns `params` with None for each leaf of an Equinox module that is no inexact array.

    These are the leaves that `equinox.filter_grad` gives no gradient for. `init` needs this where
    `update` needs `select_trainable`.
    """
    module_type = getattr(sys.modules.get("equinox"), "Module", ())

    def filter_leaf(leaf: Any) -> Any:
        return leaf if jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.inexact) else None

    def is_module(node: Any) -> bool:
        return isinstance(node, module_type)

    def filter_node(node: Any) -> Any:
        return jax.tree.map(filter_leaf, node) if is_module(node) else node

    return jax.tree.map(filter_node, params, is_leaf=is_module)


def select_trainable(params: Any, grads: Any) -> Any:
    """Returns `params` with None wherever `grads` has None, as a whole Equinox module requires.

    Trees whose structures differ in any other way are returned unchanged, for the caller to check.
    """
    flatten: Any = functools.partial(jax.tree.flatten, is_leaf=lambda node: node is None)
    (param_leaves, structure), (grad_leaves, grad_structure) = flatten(params), flatten(grads)
    if params is None or structure != grad_structure:
        return params
    pairs = zip(param_leaves, grad_leaves, strict=True)
    return structure.unflatten(None if grad is None else param for param, grad in pairs)


def _list_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def count_elements(tree: Any) -> int:
    """Returns the total size of the leaves, which may be `jax.ShapeDtypeStruct`s."""
    return sum(map(math.prod, _list_shapes(tree)))


def check_same_shapes(name: str, tree: Any, reference: Any, reference_name: str) -> None:
    """Raises ValueError unless the two trees have the same structure and shapes."""
    structure: Any = jax.tree.structure(tree)
    if structure != jax.tree.structure(reference) or _list_shapes(tree) != _list_shapes(reference):
        raise ValueError(
            f"The {name} do not match the {reference_name}: pass trees of the same structure and "
            f"shapes. Got {jax.tree.map(jnp.shape, tree)} and {jax.tree.map(jnp.shape, reference)}."
        )


def check_state(state: Any, expected: Any) -> None:
    """Raises ValueError unless `state` has the shapes of `expected`, the result of `init`."""
    shapes, expected_shapes = _list_shapes(state), _list_shapes(expected)
    nodes = jax.tree.leaves(state, is_leaf=pickling.is_outdated)
    is_current = type(state) is type(expected) and not any(map(pickling.is_outdated, nodes))
    if shapes != expected_shapes or not is_current:
        raise ValueError(
            "The optimizer state does not match these parameters and options. If it was read from "
            "a checkpoint or saved by an earlier release, use "
            "`mg.upgrade_state(saved, tx.init(params))`. Otherwise it was made for other shapes, "
            "or another `num_slaves`, `rank`, `track` or domain: use the options that it was made "
            f"with, or call `init` again. Got shapes {shapes[:12]}, "
            f"expected {expected_shapes[:12]}."
        )


def _get_varying_axes(tree: Any) -> set[Any]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return {axis for leaf_type in types for axis in leaf_type.manual_axis_type.varying}


def match_varying_axes(tree: Any, reference: Any) -> Any:
    """Marks every leaf as varying over each `shard_map` axis that a leaf of `reference` varies on.

    Only the types change, which the carry of a loop requires. Outside `shard_map` nothing does.
    """
    axes = _get_varying_axes(reference)

    def cast_leaf(leaf: Any) -> Any:
        return jax.lax.pcast(leaf, tuple(axes - _get_varying_axes(leaf)), to="varying")

    return jax.tree.map(cast_leaf, tree) if axes else tree


def shard_like(array: jax.Array, reference: Any) -> jax.Array:
    """Shards `array` like `reference` on an explicit mesh. On other meshes the compiler does."""
    sharding = jax.typeof(reference).sharding
    return jax.sharding.reshard(array, sharding) if any(sharding.spec) else array


def _replicate(array: Any) -> jax.Array:
    sharding = jax.typeof(array).sharding
    return (
        jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array
    )


def flatten(tree: Any, dtype: np.dtype) -> jax.Array:
    """Concatenates the leaves. An empty tree gives one zero, since Orbax rejects empty arrays."""
    parts = [jnp.ravel(_replicate(x)).astype(dtype) for x in jax.tree.leaves(tree) if jnp.size(x)]
    return jnp.concatenate(parts) if parts else jnp.zeros(1, dtype)


def unflatten(vector: jax.Array, like: Any) -> Any:
    """Inverts `flatten`, keeping the dtype of `vector`."""
    leaves, structure = jax.tree.flatten(like)
    sizes = [jnp.size(leaf) for leaf in leaves]
    parts = jax.lax.split(vector[: sum(sizes)], sizes) if leaves else []
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [shard_like(x.reshape(jnp.shape(leaf)), leaf) for x, leaf in pairs]
    )


def transpose_leaves(trees: list[Any], like: Any, template: Any) -> Any:
    """Converts one `template`-shaped tree per leaf of `like` to a `template` of trees like it."""
    structure = jax.tree.structure(like)
    return jax.tree.map(lambda _, *leaves: jax.tree.unflatten(structure, leaves), template, *trees)


def split_leaves(tree: Any, like: Any, template: Any) -> list[Any]:
    """Inverts `transpose_leaves`."""
    leaves, count = jax.tree.leaves(tree), len(jax.tree.leaves(like))
    structure = jax.tree.structure(template)
    return [jax.tree.unflatten(structure, leaves[index::count]) for index in range(count)]
