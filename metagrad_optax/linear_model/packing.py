"""Packs a pytree of arrays into one float32 vector, and addresses its leaves by name.

A compiled call costs a few microseconds for each input or output array, as does learning one row.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class PackedField:
    """The location of one leaf in a packed vector."""

    span: slice
    shape: tuple[int, ...]
    dtype: np.dtype

    def view(self, vector: Any) -> Any:
        """Return this leaf of `vector`. For a NumPy vector, it shares the vector's memory."""
        return vector[self.span].view(self.dtype).reshape(self.shape)


class PackedLayout:
    """The layout of pytrees with the shapes of `template`, and its dtypes of 32 or 64 bits.

    Attributes:
        fields: `template` with a `PackedField` for each leaf.
        size: The length of a packed vector.
    """

    def __init__(self, template: Any) -> None:
        leaves, structure = jax.tree.flatten(template)
        fields, self.size = [], 0
        for leaf in leaves:
            if leaf.dtype.itemsize % 4:
                raise TypeError(f"A packed leaf must have 32 or 64 bits, got {leaf.dtype}.")
            span = slice(self.size, self.size + math.prod(leaf.shape) * leaf.dtype.itemsize // 4)
            fields.append(PackedField(span, leaf.shape, leaf.dtype))
            self.size = span.stop
        self.fields = jax.tree.unflatten(structure, fields)

    def pack(self, tree: Any) -> jax.Array:
        """Return `tree` as one vector. Its structure, shapes and dtypes must be the template's."""

        def flatten_leaf(field: PackedField, leaf: jax.Array) -> jax.Array:
            if (leaf.shape, leaf.dtype) != (field.shape, field.dtype):
                raise TypeError(f"Expected a leaf like {field}, got {jax.typeof(leaf)}.")
            return jax.lax.bitcast_convert_type(leaf, jnp.float32).ravel()

        return jnp.concatenate(jax.tree.leaves(jax.tree.map(flatten_leaf, self.fields, tree)))

    def pack_on_host(self, tree: Any) -> np.ndarray:
        """Return `tree` as one NumPy vector, after casting each leaf to the template's dtype."""
        vector = np.zeros(self.size, np.float32)
        jax.tree.map(lambda view, leaf: np.copyto(view, leaf, "unsafe"), self.unpack(vector), tree)
        return vector

    def unpack(self, vector: Any) -> Any:
        """Return the pytree of views of `vector`."""
        return jax.tree.map(lambda field: field.view(vector), self.fields)
