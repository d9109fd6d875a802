"""Reads the master's weights from an optimizer state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.core.master import Master, Memories


def find_states(state: optax.OptState, attribute: str) -> list[Any]:
    """Returns the NamedTuples in `state` that have `attribute`, at any depth."""

    def has_attribute(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, attribute)

    return [node for node in jax.tree.leaves(state, is_leaf=has_attribute) if has_attribute(node)]


def find_single_state(state: optax.OptState, attribute: str) -> Any:
    """Returns the only NamedTuple in `state` that has `attribute`, or raises ValueError."""
    matches = find_states(state, attribute)
    if len(matches) != 1:
        raise ValueError(
            f"Expected the state of one suitable MetaGrad optimizer, found {len(matches)}. "
            "If `state` holds several, pass the subtree that holds only one."
        )
    return matches[0]


def read_master(state: optax.OptState) -> Master:
    """Returns the grid of rates η in descending order, and the master's weight on each.

    It works on the state of every optimizer except `ogd`, also inside a chain or under `jit`.
    `metagrad_coordinate` has a master for each parameter, so its fields are trees like the
    parameters. The learning-rate tuner has a row for each of its scales.

    >>> import jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx = optax.chain(optax.clip(1.0), mg.metagrad_full(mg.Ball(1.0), num_slaves=3))
    >>> run = mg.run_online(tx, lambda w, x: jnp.abs(w - x), 0.0, jnp.full(100, 0.25))
    >>> mg.read_master(run.state).rates.tolist()
    [0.25, 0.125, 0.0625]
    """
    master = find_single_state(state, "master").master()

    def sort_by_rate(rates: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.take_along_axis(values, jnp.argsort(-rates, axis=-1), axis=-1)

    return Master(*(jax.tree.map(sort_by_rate, master.rates, field) for field in master))


def read_memories(state: optax.OptState) -> Memories:
    """Returns the memory lengths of `metagrad`, in rounds, and the master's weight on each.

    >>> import jax.numpy as jnp, metagrad_optax as mg
    >>> wave = 100 + jnp.sin(jnp.arange(2000) / 50)
    >>> run = mg.run_linear(mg.metagrad(), jnp.ones((2000, 1)), wave, "squared")
    >>> memories, weights = mg.read_memories(run.state)
    >>> memories.tolist(), int(weights.argmax())
    ([inf, 20.0, 1.0], 2)
    """
    return find_single_state(state, "memories").memories()
