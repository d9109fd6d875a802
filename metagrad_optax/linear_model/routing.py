"""Decides whether `run_linear` uses the sparse learner or the dense loop."""

from typing import Any

import jax
import optax

from metagrad_optax.algorithms.metagrad import factory
from metagrad_optax.core import validation
from metagrad_optax.linear_model.sparse_learner import MAX_DENSE_COLUMNS, is_wide_sparse
from metagrad_optax.linear_model.sparse_runner import SparseCarry


def _supports_sparse_learner(options: factory.Options | None, comparator: Any) -> bool:
    if options is None or options.domain is not None or options.rank not in (None, 0):
        return False
    return not validation.is_traced(options.weight_decay, comparator)


def starts_sparse_run(
    tx: optax.GradientTransformation, X: Any, params_spec: jax.ShapeDtypeStruct, comparator: Any
) -> bool:
    """Return whether a new run whose first chunk has the features `X` uses the sparse learner.

    Raises:
        ValueError: If `metagrad()` alone would use it, but `tx` cannot. The dense loop would then
            run a different algorithm, at a cost proportional to the number of columns.
    """
    if not is_wide_sparse(X):
        return False
    if _supports_sparse_learner(factory.get_options(tx), comparator):
        return True
    if _contains_default_metagrad(tx, params_spec):
        raise ValueError(
            f"`X` is sparse with {X.shape[1]:,} columns, for which `metagrad()` runs as `rank=0` "
            "and updates only the non-zeros. That requires `tx` to be the output of `metagrad` "
            "itself, with no chain or wrapper, and no traced `weight_decay` or `comparator`. Pass "
            "`mg.metagrad()` directly. Or give it an explicit `rank` to run at the cost of dense "
            "rows: `rank=0` is the same algorithm."
        )
    return False


def resumes_sparse_run(tx: optax.GradientTransformation, end: Any, comparator: Any) -> bool:
    """Return whether a run that resumes from the carry `end` uses the sparse learner."""
    if not isinstance(end, SparseCarry):
        return False
    options = factory.get_options(tx)
    if not (
        options and _supports_sparse_learner(options, comparator) and options.track == end.track
    ):
        raise ValueError(
            "`resume` is a run over sparse rows, so `tx` must be "
            f"`metagrad(track={bool(end.track)})`, with no domain, chain or wrapper, and with "
            "`rank` None or 0."
        )
    return True


def _contains_default_metagrad(tx: Any, params_spec: jax.ShapeDtypeStruct) -> bool:
    """Return whether `tx` wraps a `metagrad` with no domain and with `rank=None`.

    A wrapper hides the options, but not the state's shapes. The default rank depends on the number
    of parameters, so no explicit rank gives the same shapes both for few and for many.
    """
    small_shape = (1,) * (params_spec.ndim - 1) + (MAX_DENSE_COLUMNS,)
    matches = []
    for spec in (params_spec.update(shape=small_shape), params_spec):
        try:
            state = jax.eval_shape(tx.init, spec)
            defaults = [jax.eval_shape(factory.metagrad(track=x).init, spec) for x in (True, False)]
        except (TypeError, ValueError):  # The state is too large, or `tx` requires another shape.
            continue
        matches.append(any(_contains_state(state, default) for default in defaults))
    return bool(matches) and all(matches)


def _contains_state(tree: Any, state: Any) -> bool:
    """Return whether a subtree of `tree` has the structure and the shapes of `state`."""

    def describe_shapes(node: Any) -> tuple:
        leaves, structure = jax.tree.flatten(node)
        return structure, [leaf.shape for leaf in leaves]

    nodes = jax.tree.leaves(tree, is_leaf=lambda node: type(node) is type(state))
    return describe_shapes(state) in map(describe_shapes, nodes)
