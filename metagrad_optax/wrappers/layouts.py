"""How the parameters' pytree is converted to a learner's arrays ("packed"), and back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core import trees


@dataclasses.dataclass(frozen=True)
class FlatLayout:
    """All parameters in one vector."""

    independent_leaves = False

    def pack_params(self, params: Any) -> jax.Array:
        """Returns the initial parameters, in the dtype of the state."""
        return trees.flatten(params, trees.get_state_dtype(params))

    def pack(self, tree: Any, like: jax.Array) -> jax.Array:
        """Returns a tree that is shaped like the parameters, packed like `like`."""
        return trees.flatten(tree, like.dtype)

    def pack_bounds(self, bounds: list[Any], params: Any, like: jax.Array) -> jax.Array:
        """Packs one array for each leaf of `params`, which broadcasts to that leaf."""
        shapes = map(jnp.shape, jax.tree.leaves(params))
        return self.pack(list(map(jnp.broadcast_to, map(jnp.asarray, bounds), shapes)), like)

    def unpack(self, packed: jax.Array, like: Any) -> Any:
        """Returns a tree with the structure and shapes of `like`, in the dtype of the state."""
        return trees.unflatten(packed, like)


@dataclasses.dataclass(frozen=True)
class LeafwiseLayout:
    """A tree like the parameters, so that the state can be sharded as they are.

    It has the methods of `FlatLayout`. Trees are matched by the order of their leaves, since Flax
    NNX passes different tree definitions to `init` and `update`.

    Attributes:
        independent_leaves: Whether no value is shared between the leaves. Each leaf's state then
            has a dtype of its own, and under `shard_map` varies only as that leaf does.
    """

    independent_leaves: bool

    def pack_params(self, params: Any) -> Any:
        shared_dtype = trees.get_state_dtype(params)

        def promote_leaf(leaf: Any) -> jax.Array:
            own_dtype = trees.get_state_dtype(leaf)
            return jnp.asarray(leaf, own_dtype if self.independent_leaves else shared_dtype)

        return jax.tree.map(promote_leaf, params)

    def pack(self, tree: Any, like: Any) -> Any:
        return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), self.unpack(tree, like), like)

    def pack_bounds(self, bounds: list[Any], params: Any, like: Any) -> Any:
        """Leaves the broadcast to the learner, so that a reduction over scalar bounds is free."""
        return self.pack(bounds, like)

    def unpack(self, packed: Any, like: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(packed))


Layout = FlatLayout | LeafwiseLayout
