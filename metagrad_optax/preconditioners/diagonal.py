"""A diagonal Σ. It is elementwise, so it applies to arrays of any shape and sharding."""

import jax

from metagrad_optax.preconditioners.base import Points


def rescale(variances: jax.Array, points: Points, ratios: jax.Array) -> tuple[jax.Array, Points]:
    """Implements `Rescalable.rescale` for Σ's diagonal."""
    denominator = ratios**2 + (1 - ratios**2) * variances
    factors = ratios / denominator
    return variances / denominator, jax.tree.map(lambda point: point * factors, points)
