"""Reads the rates and the averaged parameters from a tuner's state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.lr_tuner import rates
from metagrad_optax.algorithms.lr_tuner.step import average_iterate
from metagrad_optax.algorithms.metagrad import stationary
from metagrad_optax.core import introspection


def _collect_rates(state: optax.OptState, get_rates: Callable[[rates.RateState], Any]) -> Any:
    """Returns the rates of every tuner in `state`, merged over the parts of a partition."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def merge_leaves(*leaves: Any) -> Any:
        tuned = [leaf for leaf in leaves if not is_masked(leaf)]
        if len(tuned) > 1:
            raise ValueError(
                f"Expected one tuner for each parameter, found {len(tuned)}. "
                "Pass the subtree of `state` that holds only one."
            )
        return (tuned or leaves)[0]

    rate_trees = [
        jax.tree.unflatten(jax.tree.structure(tuner.tuning_origin), get_rates(tuner.rate_state))
        for tuner in introspection.find_states(state, "rate_state")
    ]
    if not rate_trees:
        raise ValueError(
            "Expected the state of a learning-rate tuner, found 0. Pass one that an earlier "
            "release saved to `mg.upgrade_state` first."
        )
    return jax.tree.map(merge_leaves, *rate_trees, is_leaf=is_masked)


def learned_rates(state: optax.OptState) -> Any:
    """Returns each leaf's rate in the latest update, without the schedule.

    Args:
        state: As for `effective_rates`.

    Returns:
        A tree like the parameters, with one scalar for each leaf. It is zero until the first
        update.
    """
    return _collect_rates(state, lambda rate_state: rate_state.last_rates)


def effective_rates(state: optax.OptState) -> Any:
    """Returns the factor on the base's step of each leaf in the latest update, for logging.

    It includes the schedule, the cap and `rate_scale`.

    >>> import jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx = mg.metagrad_adamw(rate_scale={"body": 0.1, "head": 1.0})
    >>> params = {"body": jnp.ones((3, 3)), "head": jnp.ones(3)}
    >>> _, state = tx.update(params, tx.init(params), params)
    >>> {name: f"{rate:.0e}" for name, rate in mg.effective_rates(state).items()}
    {'body': '4e-05', 'head': '4e-04'}

    Args:
        state: The state of `tune_learning_rate`, `metagrad_adamw`, `metagrad_soap` or
            `metagrad_muon`, or of a chain, wrapper or partition that holds them.

    Returns:
        A tree like the parameters, with one scalar for each leaf. A leaf that a partition assigns
        to another optimizer has an `optax.MaskedNode`.
    """
    return _collect_rates(
        state, lambda rate_state: rates.get_schedule_weight(rate_state) * rate_state.last_rates
    )


def find_schedule_free_states(state: optax.OptState) -> list[optax.contrib.ScheduleFreeState]:
    """Returns the states of Optax's schedule-free optimizers in `state`."""
    candidates = introspection.find_states(state, "base_optimizer_state")
    return [node for node in candidates if isinstance(node, optax.contrib.ScheduleFreeState)]


def eval_params(state: optax.OptState, params: optax.Params) -> optax.Params:
    """Returns the parameters to evaluate or deploy: the average of the iterates, if one is kept.

    For `metagrad` with no domain, they are those of its slaves that never forget. Its own may suit
    only the very next row. Continue training from `params`, not from the result.

    >>> import jax.numpy as jnp, optax, metagrad_optax as mg
    >>> params = {"w": jnp.ones(2)}
    >>> state = optax.chain(optax.clip(1.0), mg.metagrad_muon()).init(params)
    >>> mg.eval_params(state, params)["w"].tolist()
    [1.0, 1.0]

    Args:
        state: The state of any optimizer, chain or wrapper. `metagrad_muon`, `metagrad_soap` and
            Optax's schedule-free optimizers keep an average. So do `metagrad_adamw` and
            `tune_learning_rate` with `average=True`.
        params: The current parameters.

    Returns:
        A tree with the structure and dtypes of `params`. A leaf that has no average is unchanged.

    Raises:
        ValueError: If `state` holds an average that matches no leaf of `params`, or is a tuner's
            state from an earlier release.
    """
    # For each leaf's path: the array in the state, and the function of it and the parameter.
    stored: dict[str, tuple[jax.Array, Callable[[jax.Array, jax.Array], Any]]] = {}

    def store_leaves(tree: Any, evaluate: Callable[[jax.Array, jax.Array], Any]) -> None:
        stored.update(
            {_format_path(path): (leaf, evaluate) for path, leaf in jax.tree.leaves_with_path(tree)}
        )

    for tuner in introspection.find_states(state, "iterate_average"):
        if not hasattr(tuner, "rate_state"):
            raise ValueError("`state` is from an earlier release. Pass it to `mg.upgrade_state`.")
        store_leaves(
            tuner.iterate_average, jax.tree_util.Partial(average_iterate, tuner.rate_state)
        )
    for schedule_free in find_schedule_free_states(state):
        store_leaves(schedule_free.z, jax.tree_util.Partial(_evaluate_schedule_free, schedule_free))
    for shifts in stationary.compute_shifts(state, params):
        store_leaves(shifts, jnp.add)

    def evaluate_leaf(path: tuple, param: Any) -> Any:
        name = _format_path(path)
        if name not in stored or stored[name][0].shape != jnp.shape(param):
            return param
        leaf, evaluate = stored.pop(name)
        return evaluate(leaf, jnp.asarray(param)).astype(jnp.result_type(param))

    result = jax.tree.map_with_path(evaluate_leaf, params)
    if stored:
        raise ValueError(
            f"`params` has no leaves with the paths and shapes of the averages {list(stored)[:5]}. "
            "Pass the parameters in the tree that `update` receives."
        )
    return result


def _evaluate_schedule_free(
    state: optax.contrib.ScheduleFreeState, z: jax.Array, param: jax.Array
) -> Any:
    return optax.contrib.schedule_free_eval_params(state._replace(z=z), param)


def _format_path(path: tuple) -> str:
    """Returns a leaf's path, whether or not Flax has wrapped the leaf in a variable."""
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")
