"""The tuner around any optimizer, and around AdamW."""

from collections.abc import Callable
from typing import Any

import optax

from metagrad_optax.algorithms.lr_tuner import transformation
from metagrad_optax.algorithms.lr_tuner.readers import find_schedule_free_states
from metagrad_optax.algorithms.lr_tuner.step import TunerOptions
from metagrad_optax.core import validation


def tune_learning_rate(
    base: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    average: bool = False,
    rate_scale: Any = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Learns the learning rate of any optimizer.

    The base's steps are normalised to the size of Adam's. The rate's prior is proportional to the
    size of the initial weights, and a scalar MetaGrad learns a correction to it.

    It adds one float for each parameter to the base's state, and one more with `average`.

    >>> import jax, jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx = mg.tune_learning_rate(optax.sgd(1.0, momentum=0.9))
    >>> params = jnp.zeros(2)
    >>> state = tx.init(params)
    >>> update = jax.jit(tx.update)
    >>> for _ in range(1000):
    ...     grads = 1000 * (params - jnp.array([3.0, -1.0]))
    ...     updates, state = update(grads, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> print(params.round(1))
    [ 3. -1.]

    Args:
        base: A whole optimizer at rate 1, such as `optax.lion(1.0)`. Its updates must be descent
            directions, which those of a bare `optax.scale_by_adam()` are not.
        learning_rate: An optional schedule. The learned rates are multiplied by its value over
            its peak so far, so only its shape matters, and zero freezes the parameters. They
            stay low while it rises. Pass a schedule here and not to `base`, where the
            normalisation would cancel it.
        average: Whether to keep an average of the iterates, which `eval_params` returns. It
            replaces a schedule. `update` then requires `params`.
        rate_scale: A factor on the rate, such as 0.1 for a part that should train more gently.
            It is a number, a tree prefix of the parameters, or a function from the parameters to
            such a prefix. The tuner does not compensate for a factor below 1.

    Returns:
        A transformation that passes `params` and any extra arguments on to `base`.
    """
    if not (hasattr(base, "init") and hasattr(base, "update")):
        raise TypeError(
            f"`base` must be an Optax optimizer, got {base!r}. "
            "Build it at rate 1 first, as in `tune_learning_rate(optax.adam(1.0))`."
        )
    options = TunerOptions(average, normalize=True)
    tx = transformation.wrap_base(base, learning_rate, rate_scale, options)

    def init(params: optax.Params) -> optax.OptState:
        state = tx.init(params)
        if find_schedule_free_states(state):
            raise ValueError(
                "`base` must not be a schedule-free optimizer: its state holds iterates of its "
                "own, which the tuner cannot rescale. Use `average=True` with a plain base, as "
                "in `metagrad_adamw(average=True)`."
            )
        return state

    return optax.GradientTransformationExtraArgs(init, tx.update)


def metagrad_adamw(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    b1: float = 0.9,
    b2: float = 0.99,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any | Callable[[optax.Params], Any] = None,
    *,
    nesterov: bool = True,
    average: bool = False,
    rate_scale: Any = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with no learning rate to choose.

    It takes the arguments of `optax.adamw`, with other defaults for `b2`, `nesterov` and
    `weight_decay`, and keeps three floats for each parameter.

    >>> import jax, jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx = mg.metagrad_adamw(optax.cosine_decay_schedule(1.0, 1000), weight_decay=1e-4)
    >>> params = {"w": jnp.zeros(2)}
    >>> state = tx.init(params)
    >>> update = jax.jit(tx.update)
    >>> for _ in range(1000):
    ...     grads = {"w": params["w"] - jnp.array([30.0, -10.0])}
    ...     updates, state = update(grads, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> print(params["w"].round())
    [ 30. -10.]

    Args:
        learning_rate: An optional schedule, as for `tune_learning_rate`. Only its shape matters.
        b1: The decay of the gradients' running mean.
        b2: The decay of their running mean square.
        eps: Added to the root of that mean square.
        eps_root: Added under the root. Make it positive to differentiate through the optimizer.
        mu_dtype: The dtype of the running mean; by default, float32 or wider.
        weight_decay: Decoupled decay, a number or a schedule. As in `optax.adamw` it is multiplied
            by the rate, here the learned one.
        mask: The leaves to decay: a tree of booleans, or a function from parameters to one.
        nesterov: Whether to use Nesterov momentum.
        average: Whether to keep an average of the iterates for `eval_params`, in a fourth float.
        rate_scale: A factor on the rate, as for `tune_learning_rate`.

    Returns:
        A transformation whose `update` requires `params`.
    """
    validation.check_decay("b1", b1)
    validation.check_decay("b2", b2)
    validation.check_positive("eps", eps, or_zero=True)
    validation.check_positive("eps_root", eps_root, or_zero=True)
    transformation.check_number_or_schedule("weight_decay", weight_decay)
    base = optax.adamw(1.0, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov=nesterov)
    return transformation.wrap_base(base, learning_rate, rate_scale, TunerOptions(average))
