"""The paper's grid of rates η = 2^i, stored in a ring buffer of K slots indexed by i mod K."""

import jax
import jax.numpy as jnp
import numpy as np

from metagrad_optax.core import validation

# With K slots, every rate of the paper's grid is active for the first 2^(K−1) rounds, and the rate
# that the worst case needs for 4^(K−1).
DEFAULT_SLOT_COUNT = 16
# More slots would only matter after 2⁶³ rounds, and their rates would leave the float32 range.
MAX_SLOT_COUNT = 64


def check_slot_count(num_slaves: int | None, default: int = DEFAULT_SLOT_COUNT) -> int:
    """Returns the number of slots for a factory's `num_slaves` argument."""
    return validation.check_count("num_slaves", num_slaves, default, MAX_SLOT_COUNT)


def compute_rates(regret_range: jax.Array, slot_count: int) -> jax.Array:
    """Returns the `slot_count` largest powers of two up to 1/(2·regret_range), each in its slot.

    The exponents are read from and written to the floats' bits. That is exact at the limits of the
    grid, where a logarithm could round either way.
    """
    dtype = regret_range.dtype
    info = jnp.finfo(dtype)
    integer_dtype, bias = jnp.dtype(f"int{info.bits}"), info.maxexp - 1
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(regret_range), integer_dtype)
    max_exponent = 2 * bias - 2 - ((bits - 1) >> info.nmant)  # Of the largest rate, with the bias.
    # Slot k has 2^k times the rate of slot 0, divided by 2^K if that exceeds the upper limit.
    exponent = jnp.maximum(max_exponent - 1, 0) // slot_count * slot_count + 1
    first_rate = jax.lax.bitcast_convert_type(exponent << info.nmant, dtype)[..., None]
    powers = jnp.asarray(2.0 ** np.arange(slot_count), dtype)
    powers = powers.reshape((1,) * regret_range.ndim + (-1,))
    is_valid = is_within_upper_limit(first_rate * powers, regret_range)
    return first_rate * jnp.where(is_valid, powers, powers * 2.0**-slot_count)


def is_within_upper_limit(rates: jax.Array, regret_range: jax.Array) -> jax.Array:
    """Returns whether η ≤ 1/(2B). A rate that exceeds this limit is never active again."""
    return rates * regret_range[..., None] <= 0.5


def is_within_lower_limit(rates: jax.Array, total_range: jax.Array) -> jax.Array:
    """Returns whether η ≥ 1/(2(S + B)), given S + B. Smaller rates are not needed yet."""
    return rates * total_range[..., None] >= 0.5
