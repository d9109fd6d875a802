"""Check that every public optimizer trains. CI runs this on the Python and JAX of GPU images."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import metagrad_optax as mg

STEP_COUNT = 1000
MAX_LOSS_RATIO = 0.01
# A factory with no required argument needs no entry.
REQUIRED_ARGUMENTS = {
    "metagrad_coordinate": [mg.Box(-1.0, 1.0)],
    "metagrad_full": [mg.Ball(1.0)],
    "metagrad_sketch": [mg.Ball(1.0)],
    "ogd": [mg.Ball(1.0)],
    "tune_learning_rate": [optax.adam(1.0)],
}
# A matrix and a vector. Their entries sum to 1, as Squint requires.
TARGET = {"kernel": jnp.arange(1.0, 13.0).reshape(4, 3) / 100, "bias": jnp.array([0.02, 0.2])}


def find_factories() -> dict[str, Callable[..., Any]]:
    """Return the public functions that are annotated to return an Optax transformation."""
    exports = {name: getattr(mg, name) for name in mg.__all__}
    return {
        name: export
        for name, export in exports.items()
        if inspect.isfunction(export)
        and "GradientTransformation" in str(inspect.signature(export).return_annotation)
    }


def compute_loss(params: optax.Params) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(params, TARGET), squared=True)


def measure_loss_ratio(tx: optax.GradientTransformation) -> float:
    """Return the loss after `STEP_COUNT` steps, divided by the initial loss."""

    @jax.jit
    def apply_step(params: optax.Params, state: optax.OptState) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    initial_params = optax.tree.full_like(TARGET, 1 / optax.tree.size(TARGET))
    params, state = initial_params, tx.init(initial_params)
    for _ in range(STEP_COUNT):
        params, state = apply_step(params, state)
    return float(compute_loss(mg.eval_params(state, params)) / compute_loss(initial_params))


def main() -> None:
    print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}")
    factories = find_factories()
    missing_names = {name for name in mg.__all__ if name.startswith("metagrad")} - set(factories)
    assert not missing_names, f"{missing_names} must be annotated to return a transformation."
    for name, factory in factories.items():
        ratio = measure_loss_ratio(factory(*REQUIRED_ARGUMENTS.get(name, [])))
        print(f"{name:20} final loss / initial loss = {ratio:.1e}")
        assert ratio < MAX_LOSS_RATIO, f"{name}: expected a ratio below {MAX_LOSS_RATIO}."


if __name__ == "__main__":
    main()
