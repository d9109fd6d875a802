"""Converts a saved state to nested dictionaries, whichever library wrote it, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# An array, or a dictionary of records by field name, key or index. Empty subtrees are omitted.
Record = Any


def _get_children(node: Any) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    return {jax.tree_util.keystr(key, simple=True): child for key, child in pairs}, structure


def to_record(tree: Any) -> Record:
    """Returns `tree` as a record. Flax, Orbax and pickle differ in containers, not in names."""
    if jax.tree_util.all_leaves([tree]):
        return tree
    children = _get_children(tree)[0].items()
    return {name: to_record(child) for name, child in children if jax.tree.leaves(child)}


def make_mismatch_error(path: str, found: Any, expected: Any) -> ValueError:
    """Returns the error for a saved state whose field `path` holds `found`."""
    return ValueError(
        "The saved state is damaged, is that of another optimizer, or was made for other "
        f"parameters or options: `{path}` holds {found}, expected {expected}. Pass as `like` the "
        "`tx.init(params)` of the optimizer that saved it."
    )


def _describe_record(record: Record) -> str:
    if isinstance(record, dict):
        return f"the fields {sorted(record)}"
    return f"shape {np.shape(record)}"


def _check_fields(record: Record, names: list[str], path: str) -> None:
    if not isinstance(record, dict):
        raise make_mismatch_error(path, _describe_record(record), f"the fields {sorted(names)}")
    missing, extra = sorted({*names} - {*record}), sorted({*record} - {*names})
    if missing:
        expected = ", ".join(f"`{path}.{name}`" for name in missing)
        raise make_mismatch_error(path, _describe_record(record), f"also {expected}")
    if extra:
        raise make_mismatch_error(path, f"the unknown fields {extra}", f"only {sorted(names)}")


def restore(
    record: Record,
    like: Any,
    path: str = "state",
    migrate: Callable[[Record, Any], Record] | None = None,
) -> Any:
    """Returns the record's values in the containers, dtypes and sharding of `like`.

    Args:
        record: The saved values.
        like: The template.
        path: The name of `record` in error messages.
        migrate: If given, `migrate(record, like)` first replaces the record of every subtree.

    Raises:
        ValueError: If a field is missing or unknown, or holds no array of the template's shape.
    """
    if migrate is not None and isinstance(record, dict):
        record = migrate(record, like)
    if jax.tree_util.all_leaves([like]):
        return _restore_leaf(record, like, path)
    children, structure = _get_children(like)
    _check_fields(record, [name for name, x in children.items() if jax.tree.leaves(x)], path)
    subtrees = (
        restore(record[name], child, f"{path}.{name}", migrate) if name in record else child
        for name, child in children.items()
    )
    return jax.tree.unflatten(structure, subtrees)


def check_shapes(record: Record, shapes: Record, path: str = "state") -> Record:
    """Returns an old format's `record` as NumPy arrays, or raises as `restore` does.

    `shapes` is a record with a shape tuple for each array, and None for an absent field.
    """
    template = jax.tree.map(np.empty, shapes, is_leaf=lambda node: isinstance(node, tuple))
    return jax.tree.map(np.asarray, to_record(restore(record, template, path)))


def _is_prng_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_numeric(leaf: Any) -> bool:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
    return jnp.issubdtype(dtype, jnp.number) or jnp.issubdtype(dtype, bool)


def _restore_leaf(saved: Any, like: Any, path: str) -> Any:
    """Returns one array. A PRNG key may be saved as a typed key or as its `key_data`."""
    if _is_prng_key(saved):
        saved = jax.random.key_data(saved)
    expected = jax.eval_shape(jax.random.key_data, like) if _is_prng_key(like) else like
    if _describe_record(saved) != _describe_record(expected):
        raise make_mismatch_error(path, _describe_record(saved), _describe_record(expected))
    if _is_numeric(expected) and not _is_numeric(saved):
        raise make_mismatch_error(path, f"a {type(saved).__name__}", "a numeric array")
    if not hasattr(like, "sharding"):
        return saved
    # An uncommitted array must stay uncommitted, so that it can follow the parameters onto a mesh.
    sharding = like.sharding if getattr(like, "committed", True) else None
    array = saved if isinstance(saved, jax.Array) and sharding else np.asarray(saved)
    array = array.astype(expected.dtype)
    if _is_prng_key(like):
        array = jax.random.wrap_key_data(jnp.asarray(array), dtype=like.dtype)
    return jax.device_put(array, sharding, may_alias=False)
