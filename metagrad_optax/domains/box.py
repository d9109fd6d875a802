"""The box: a lower and an upper bound on each parameter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core import trees, validation
from metagrad_optax.core.numerics import replace_zeros, safe_norm
from metagrad_optax.domains.base import BoundedDomain
from metagrad_optax.domains.pivoting import compute_bound_correction
from metagrad_optax.preconditioners.base import CurvatureState, Projectable


def _list_bound_leaves(name: str, bound: Any, params: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(params)
    try:
        try:
            parts = jax.tree.leaves(jax.tree.broadcast(bound, params))
        except ValueError:  # A list of numbers may represent an array.
            parts = structure.flatten_up_to(bound)  # type: ignore[attr-defined]
        parts = [jnp.asarray(x) if validation.is_traced(x) else np.array(x, float) for x in parts]
        for part, leaf in zip(parts, leaves, strict=True):
            np.broadcast_to(np.broadcast_to(0, part.shape), jnp.shape(leaf))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The Box's `{name}` does not match the parameters: pass a number, or a tree whose "
            f"leaves broadcast to the shapes {jax.tree.map(jnp.shape, params)}. "
            f"Got shapes {jax.tree.map(jnp.shape, bound)}."
        ) from error
    return parts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Box(BoundedDomain):
    """Each parameter lies between `lower` and `upper`.

    Args:
        lower: A finite number, or a pytree like the parameters (or a prefix of it) whose
            leaves broadcast to theirs.
        upper: As for `lower`. Where it equals `lower`, the parameter is fixed.
        around_init: Measure the bounds from the initial parameters instead of from zero.
    """

    lower: Any
    upper: Any
    around_init: bool = dataclasses.field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        lowers, uppers = jax.tree.leaves(self.lower), jax.tree.leaves(self.upper)
        if validation.is_traced(lowers, uppers):
            return
        if not all(np.isfinite(np.asarray(x, float)).all() for x in lowers + uppers):
            raise ValueError(
                f"The bounds of a Box must be finite, got lower={self.lower} and "
                f"upper={self.upper}. For a one-sided bound, pass a projection such as "
                "`optax.projections.projection_non_negative` to `metagrad`."
            )
        if all(np.ndim(x) == 0 for x in lowers + uppers) and len(lowers) == len(uppers) == 1:
            self._check_order(lowers, uppers)

    def _check_order(self, lowers: list, uppers: list) -> None:
        pairs = list(zip(lowers, uppers, strict=True))
        if any(np.any(a > b) for a, b in pairs) or all(np.all(a == b) for a, b in pairs):
            raise ValueError(
                f"Box requires lower < upper, got lower={self.lower} and upper={self.upper}. "
                "They may be equal for some parameters, but not for all."
            )

    def list_bounds(self, params: Any) -> tuple[list[Any], list[Any]]:
        """Returns the lower and the upper bound for each leaf of `params`, not broadcast."""
        if not jax.tree.leaves(params):
            return [], []
        lowers = _list_bound_leaves("lower", self.lower, params)
        uppers = _list_bound_leaves("upper", self.upper, params)
        if not validation.is_traced(lowers, uppers):
            self._check_order(lowers, uppers)
        return lowers, uppers

    def to_intervals(self, array: jax.Array) -> "Box":
        """Returns a one-dimensional box for each element of `array`, on a new trailing axis."""
        lower, upper = (
            trees.shard_like(jnp.broadcast_to(bound, array.shape), array)[..., None]
            for bound in (self.lower, self.upper)
        )
        return Box(lower, upper)

    def get_default_sigma(self) -> jax.Array:
        return jnp.max(self.upper - self.lower) / 2

    def get_diameter(self) -> jax.Array:
        return safe_norm(self.upper - self.lower)

    def measure_violation(self, points: jax.Array) -> jax.Array:
        scale = replace_zeros(jnp.maximum(jnp.abs(self.lower), jnp.abs(self.upper)))
        distance = jnp.abs(points - self.project(points))
        return jnp.max(distance / jnp.broadcast_to(scale, points.shape), axis=-1)

    def project(self, point: jax.Array) -> jax.Array:
        return jnp.clip(*jnp.broadcast_arrays(point, self.lower, self.upper))

    def compute_regret_range(
        self, point: jax.Array, gradient: jax.Array, regrets: jax.Array
    ) -> jax.Array:
        centre, half_width = (self.upper + self.lower) / 2, (self.upper - self.lower) / 2
        centre_regret = jnp.abs(jnp.sum((point - centre) * gradient, axis=-1))
        return jnp.sum(half_width * jnp.abs(gradient), axis=-1) + centre_regret

    def compute_corrections(
        self, points: jax.Array, preconditioner: Projectable, state: CurvatureState
    ) -> jax.Array:
        def compute_correction(box: Box, factor: jax.Array, point: jax.Array) -> jax.Array:
            return compute_bound_correction(factor, point, box.lower, box.upper)

        return preconditioner.project(state, points, self.make_projector(compute_correction))
