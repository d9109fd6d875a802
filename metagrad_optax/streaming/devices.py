"""Selects the local CPU, regardless of the caller's default device and mesh."""

from collections.abc import Callable
from typing import Any

import jax

from metagrad_optax.streaming.interrupts import call_with_setting


def get_cpu_device() -> Any:
    """Return this process's first CPU device. `jax.devices` also lists those of other hosts."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        platforms = jax.config.jax_platforms or "cuda"
        raise RuntimeError(
            "The estimators, the forecast combiner and runs over wide sparse rows need JAX's CPU "
            "backend, which is not available. Add it to `JAX_PLATFORMS` (or `jax_platforms`) "
            f"before JAX starts, as in JAX_PLATFORMS={platforms},cpu. The first platform listed "
            "remains the default."
        ) from error


def call_without_mesh[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, called outside any `jax.set_mesh` context."""
    if jax.sharding.get_abstract_mesh().empty:
        return function(*args)
    return call_with_setting(jax.set_mesh, jax.sharding.get_mesh(), None, function, *args)


def call_on_cpu[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, called with the local CPU as the default device and no mesh."""
    current_device = jax.config.jax_default_device
    return call_with_setting(
        jax.default_device, current_device, get_cpu_device(), call_without_mesh, function, *args
    )
