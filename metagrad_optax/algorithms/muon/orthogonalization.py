"""Replaces matrices by nearly semi-orthogonal ones, with matrix products alone."""

import collections
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from metagrad_optax.core.numerics import replace_zeros, safe_norm

# Each step maps a singular value s to as + bs³ + cs⁵. These are the Polar Express coefficients
# (Amsel and others, 2025), with a margin of 1% for rounding. They take [0.001, 1] to 1 ± 0.15.
COEFFICIENTS = (
    (8.2051, -22.9019, 16.4607),
    (4.0669, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
)
# Keeps the largest singular value below 1 after rounding to bfloat16.
NORM_MARGIN = 1.02


def _distribute_stack(stack: jax.Array) -> jax.Array:
    """Splits the iteration over all devices of the mesh, by matrices or else by columns."""
    mesh = jax.typeof(stack).sharding.mesh
    device_count = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if device_count == 1:
        return stack
    # A step costs short²·(2·long + short) for a matrix. Splitting columns divides the first term.
    count, short, long = stack.shape
    cost_by_matrices = math.ceil(count / device_count) * (2 * long + short)
    cost_by_columns = count * (2 * long / device_count + short)
    axes = mesh.auto_axes
    spec = jax.P(axes) if cost_by_matrices <= cost_by_columns else jax.P(None, None, axes)
    return jax.lax.with_sharding_constraint(stack, jax.NamedSharding(mesh, spec))


def _run_newton_schulz(stack: jax.Array, dtype: Any) -> jax.Array:
    """Runs the Newton-Schulz iteration in `dtype`.

    Optax's version is a loop, at each step of which a GPU would wait for its host.
    """
    x, identity = stack.astype(dtype), jnp.eye(stack.shape[1], dtype=dtype)[None]
    for a, b, c in COEFFICIENTS:
        x = _distribute_stack(x)
        gram = x @ x.mT
        # XLA propagates shardings through elementwise operations first. Ending on an unconstrained
        # product therefore leaves the updates sharded like the parameters.
        x = (a * identity + b * gram + c * (gram @ gram)) @ x
    return x.astype(stack.dtype)


def _normalize_stack(stack: jax.Array) -> jax.Array:
    norms = safe_norm(safe_norm(stack))[:, None, None]
    return stack / (NORM_MARGIN * replace_zeros(norms))


def orthogonalize_stacks(stacks: list[jax.Array], dtype: Any) -> list[jax.Array]:
    """Orthogonalises each matrix of each stack, in one batch for each shape of matrix.

    Args:
        stacks: Arrays of shape (matrices, shorter side, longer side).
        dtype: The dtype of the iteration. None means bfloat16, except on a CPU.
    """
    groups = collections.defaultdict(list)
    for index, stack in enumerate(stacks):
        groups[stack.shape[1:], stack.dtype].append(index)
    results = list(stacks)
    for indices in groups.values():
        batch = jnp.concatenate([_normalize_stack(stacks[index]) for index in indices])
        if dtype is None:
            batch = jax.lax.platform_dependent(
                batch,
                cpu=functools.partial(_run_newton_schulz, dtype=batch.dtype),
                default=functools.partial(_run_newton_schulz, dtype=jnp.bfloat16),
            )
        else:
            batch = _run_newton_schulz(batch, dtype)
        ends = list(itertools.accumulate(len(stacks[index]) for index in indices))
        for index, part in zip(indices, jnp.split(batch, ends[:-1]), strict=True):
            results[index] = part
    return results
