"""Muon's state and step, and `metagrad_muon`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from metagrad_optax.algorithms.lr_tuner import averaging, transformation
from metagrad_optax.algorithms.momentum import EPSILON, clip_gradient, update_momentum
from metagrad_optax.algorithms.muon.layout import MatrixLayout, get_layouts
from metagrad_optax.algorithms.muon.orthogonalization import orthogonalize_stacks
from metagrad_optax.core import validation
from metagrad_optax.core.numerics import safe_sqrt
from metagrad_optax.core.pickling import register_state

# The number of steps in the gradients' running mean square, as with Adam's b2 = 0.99.
VARIANCE_MEMORY = 100.0
# A column this much smaller than the typical one holds only rounding error, and is not magnified.
DAMPING = 1e-3


@register_state("muon")
class MuonState(NamedTuple):
    """The state of Muon.

    Attributes:
        count: The number of updates so far.
        gradient_mean: The running mean of the gradients, in a tree like the parameters.
        gradient_variances: For each leaf in order, the gradients' running mean square in each
            column of its matrices or, if it holds no matrix, in each entry.
    """

    count: jax.Array  # type: ignore[assignment]
    gradient_mean: optax.Updates
    gradient_variances: Any


def _init_variances(leaf: jax.Array, layout: MatrixLayout | None) -> jax.Array:
    if layout is None:
        return jnp.zeros_like(leaf)
    count, _, long = layout.stack_shape
    return jnp.zeros((count, 1, long), leaf.dtype)


def _compute_column_squares(stack: jax.Array) -> jax.Array:
    return jnp.mean(stack**2, axis=1, keepdims=True)


def _graft_columns(orthogonal: jax.Array, adam_step: jax.Array) -> jax.Array:
    """Gives each column of `orthogonal` the RMS that it has in `adam_step`.

    The step then shortens, as Adam's does, where the gradients cancel or are rare.
    """
    squares = _compute_column_squares(orthogonal) + DAMPING**2 / orthogonal.shape[2]
    return orthogonal * safe_sqrt(_compute_column_squares(adam_step) / squares)


def _precondition_leaves(
    grads: list[jax.Array],
    momenta: list[jax.Array],
    variances: list[jax.Array],
    count: jax.Array,
    layouts: tuple[MatrixLayout | None, ...],
    iteration_dtype: Any,
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Returns each leaf's preconditioned gradient and new variances."""
    stacks = [x.to_stack(m) for x, m in zip(layouts, momenta, strict=True) if x is not None]
    orthogonal_stacks = iter(orthogonalize_stacks(stacks, iteration_dtype))
    steps, new_variances = [], []
    for grad, momentum, variance, layout in zip(grads, momenta, variances, layouts, strict=True):
        weight = averaging.get_newest_weight(count.astype(grad.dtype), VARIANCE_MEMORY)
        squares = grad**2 if layout is None else _compute_column_squares(layout.to_stack(grad))
        variance = averaging.update_mean(variance, squares, weight)
        step = momentum if layout is None else layout.to_stack(momentum)
        step /= safe_sqrt(variance) + EPSILON
        if layout is not None:
            # Orthogonalisation would turn an idle entry's decaying momentum into full steps.
            grafted = _graft_columns(next(orthogonal_stacks), step)
            step = layout.from_stack(jnp.where(layout.to_stack(grad) == 0, step, grafted))
        steps.append(step)
        new_variances.append(variance)
    return steps, new_variances


@functools.partial(jax.jit, static_argnames=("layouts", "iteration_dtype"))
def _update(
    grads: Any, state: MuonState, momentum: chex.Numeric, layouts: tuple, iteration_dtype: Any
) -> tuple[optax.Updates, MuonState]:
    leaves, structure = jax.tree.flatten(grads)
    if not leaves:
        return grads, state
    count = optax.safe_increment(state.count)
    leaves = list(map(clip_gradient, leaves))
    pairs = zip(jax.tree.leaves(state.gradient_mean), leaves, strict=True)
    means, momenta = zip(*(update_momentum(*pair, momentum, count) for pair in pairs), strict=True)
    precondition = functools.partial(
        _precondition_leaves, layouts=layouts, iteration_dtype=iteration_dtype
    )
    variances = list(state.gradient_variances)
    if mesh_axes := jax.typeof(leaves[0]).sharding.mesh.explicit_axes:
        # Stacking reshapes sharded axes, for which the compiler must choose the layout.
        shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, (leaves, variances))
        precondition = jax.sharding.auto_axes(precondition, axes=mesh_axes, out_sharding=shardings)
    steps, variances = precondition(leaves, list(momenta), variances, count)
    state = MuonState(count, jax.tree.unflatten(structure, means), tuple(variances))
    return jax.tree.unflatten(structure, steps), state


def scale_by_muon(
    momentum: chex.Numeric, dimension_numbers: Any, iteration_dtype: Any
) -> optax.GradientTransformation:
    """Returns the transformation from gradients to Muon's preconditioned gradients."""

    def init(params: optax.Params) -> MuonState:
        leaves = jax.tree.leaves(params)
        layouts = get_layouts(params, dimension_numbers) if leaves else ()
        # `optax.tree.map_params` needs the state of an empty tree to be a prefix of any other.
        variances = tuple(map(_init_variances, leaves, layouts)) or jnp.zeros((), jnp.int32)
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params), variances)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MuonState]:
        layouts = get_layouts(updates, dimension_numbers)
        return _update(updates, state, momentum, layouts, iteration_dtype)

    return optax.GradientTransformation(init, update)


def metagrad_muon(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any | Callable[[optax.Params], Any] = None,
    *,
    rate_scale: Any = 1.0,
    momentum: float = 0.9,
    weight_dimension_numbers: Any = None,
    iteration_dtype: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon with no learning rate, no schedule and no labelling of leaves.

    It orthogonalises the momentum of every matrix, embeddings and heads included, and takes Adam's
    step on vectors. It learns its rates as `tune_learning_rate` does, and keeps an average of the
    iterates. Evaluate and deploy `eval_params(state, params)`, not `params`.

    It keeps three floats for each parameter, and one for each column of a matrix.

    >>> import jax, jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx, target = mg.metagrad_muon(), jnp.array([[3.0, -1.0], [1.0, 2.0]])
    >>> params = jnp.zeros((2, 2))
    >>> state = tx.init(params)
    >>> for _ in range(500):
    ...     updates, state = tx.update(params - target, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> mg.eval_params(state, params).round().tolist()
    [[3.0, -1.0], [1.0, 2.0]]

    Args:
        learning_rate: An optional schedule, as for `tune_learning_rate`.
        weight_decay: Decoupled decay, a number or a schedule. It is multiplied by the learned rate.
        mask: The leaves to decay: a tree of booleans, or a function from parameters to one.
        rate_scale: A factor on the rate, as for `tune_learning_rate`.
        momentum: The decay of the gradients' running mean, which has Nesterov's look-ahead.
        weight_dimension_numbers: Each leaf's matrix axes, as a tree prefix of the parameters or a
            function from the parameters to one. It holds `optax.contrib.MuonDimensionNumbers`, or
            None for leaves that take Adam's step. By default the axes are inferred from shapes.
        iteration_dtype: The dtype of the orthogonalisation. By default it is bfloat16 on an
            accelerator, and the state's dtype on a CPU.

    Returns:
        A transformation whose `update` requires `params`.

    References:
        Jordan and others, [Muon](https://kellerjordan.github.io/posts/muon/), 2024.
        Amsel and others, [The Polar Express](https://arxiv.org/abs/2505.16932), 2025.
    """
    validation.check_decay("momentum", momentum)
    if iteration_dtype is not None and not jnp.issubdtype(iteration_dtype, jnp.floating):
        raise TypeError(f"`iteration_dtype` must be a floating-point dtype, got {iteration_dtype}.")
    direction = scale_by_muon(momentum, weight_dimension_numbers, iteration_dtype)
    return transformation.wrap_matrix_base(direction, learning_rate, weight_decay, mask, rate_scale)
