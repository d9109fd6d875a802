"""Packs each coordinate's counters into one float, so that they take one element of the state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# The fields fill the 24 bits that float32 represents exactly, and the flag is the sign.
COUNT_BITS, FIELD_BITS = 18, 3
MAX_FIELD = 2**FIELD_BITS - 1


class Counters(NamedTuple):
    """A coordinate's counters, as int32 arrays and one mask.

    Attributes:
        value_count: The number of non-zero values in its average. From 2¹⁸ it wraps to 2¹⁷.
        reset_count: The number of times that its average was reset downwards.
        outlier_count: See `feature_scaling.MAX_OUTLIER_COUNT`.
        is_all_small: Whether every value in the current period was far below the average.
    """

    value_count: jax.Array
    reset_count: jax.Array
    outlier_count: jax.Array
    is_all_small: jax.Array


def unpack(packed: jax.Array) -> Counters:
    """Returns the counters in a JAX or NumPy array."""
    bits = abs(packed).astype(jnp.int32)
    fields = bits >> COUNT_BITS
    return Counters(
        bits & (2**COUNT_BITS - 1), fields & MAX_FIELD, fields >> FIELD_BITS, packed < 0
    )


def pack(counters: Counters, dtype: jnp.dtype) -> jax.Array:
    count, reset_count, outlier_count, is_all_small = counters
    count = jnp.where(count < 2**COUNT_BITS, count, 2 ** (COUNT_BITS - 1))
    bits = count | (reset_count | outlier_count << FIELD_BITS) << COUNT_BITS
    return jnp.where(is_all_small, -bits, bits).astype(dtype)
