"""Every public transformation. An entry in CASES adds it to all the parametrised suites."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad_optax as mg


class Case(NamedTuple):
    factory: Callable
    options: dict
    # Whether it takes no σ, and whether its state is laid out like the parameters.
    untuned: bool = False
    leafwise: bool = False

    @property
    def domain(self):
        return mg.Simplex() if self.factory is mg.squint else self.options.get("domain")

    def make(self, wrap=lambda factory: factory, **overrides):
        tx = wrap(self.factory)(**self.options | overrides)
        return add_unit_features(tx) if isinstance(self.domain, mg.PredictionBound) else tx


CASES = {
    "full_ball": Case(mg.metagrad_full, {"domain": mg.Ball(2.0)}),
    "full_box": Case(mg.metagrad_full, {"domain": mg.Box(-1.0, 1.0)}),
    "full_simplex": Case(mg.metagrad_full, {"domain": mg.Simplex()}),
    "full_bound": Case(mg.metagrad_full, {"domain": mg.PredictionBound(2.0), "sigma": 1.0}),
    "sketch": Case(mg.metagrad_sketch, {"domain": mg.Ball(2.0), "rank": 1}),
    "coordinate": Case(mg.metagrad_coordinate, {"domain": mg.Box(-1.0, 1.0)}, leafwise=True),
    "ogd": Case(mg.ogd, {"domain": mg.Box(-1.0, 1.0)}),
    "free": Case(mg.metagrad, {}, untuned=True),
    "free_sketch": Case(mg.metagrad, {"rank": 1}, untuned=True),
    "free_steady": Case(mg.metagrad, {"track": False}, untuned=True),
    "free_diagonal": Case(mg.metagrad, {"rank": 0}, untuned=True, leafwise=True),
    "free_ball": Case(mg.metagrad, {"domain": mg.Ball(2.0)}, untuned=True),
    "squint": Case(mg.squint, {}),
    "tuner": Case(mg.tune_learning_rate, {"base": optax.lion(1.0)}, untuned=True, leafwise=True),
    "adamw": Case(mg.metagrad_adamw, {}, untuned=True, leafwise=True),
    "averaged": Case(mg.metagrad_adamw, {"average": True}, untuned=True, leafwise=True),
    "soap": Case(mg.metagrad_soap, {}, untuned=True, leafwise=True),
    "muon": Case(mg.metagrad_muon, {}, untuned=True, leafwise=True),
}


# The other cases share their wrapper with one of these, and are deselected by default.
QUICK_CASES = {"full_ball", "coordinate", "free", "free_diagonal", "adamw", "muon"}


def parametrize_cases(predicate=lambda case: True, mark=pytest.mark.slow):
    """Parametrises `case`. Those not in QUICK_CASES get `mark`."""
    cases = [
        pytest.param(case, id=name, marks=[] if name in QUICK_CASES else mark)
        for name, case in CASES.items()
        if predicate(case)
    ]
    return pytest.mark.parametrize("case", cases)


def add_unit_features(tx):
    """Returns `tx` with the features that a PredictionBound requires, set to all ones."""

    def update(updates, state, params=None, **extra_args):
        ones = jax.tree.map(jnp.ones_like, updates)
        return tx.update(
            updates, state, params, **extra_args | {"features": ones, "next_features": ones}
        )

    return optax.GradientTransformationExtraArgs(tx.init, update)


def normalize_to_simplex(params):
    """Returns parameters of the same shapes that lie in every domain above."""
    total = sum(jnp.abs(x).sum() for x in jax.tree.leaves(params))
    return jax.tree.map(lambda x: jnp.abs(x) / total, params)


def make_params(dtype=jnp.float32):
    """Returns a scalar, and a vector whose length is the default number of slaves."""
    return {"bias": jnp.asarray(0.5, dtype), "weights": jnp.full(16, 1 / 32, dtype)}


def make_gradients(params, steps, scale=1.0, seed=0):
    """Returns noisy gradients with a constant mean, so that every optimizer moves."""
    rng = np.random.default_rng(seed)
    means = jax.tree.map(lambda x: rng.normal(size=x.shape), params)

    def sample_leaf(mean, like):
        return jnp.asarray(scale * (mean + rng.normal(size=mean.shape) / 2), like.dtype)

    return [jax.tree.map(sample_leaf, means, params) for _ in range(steps)]


def run_steps(tx, params, grads, state=None, update=None):
    """Runs the plain Optax loop, and returns the last parameters and state."""
    state = tx.init(params) if state is None else state
    for grad in grads:
        updates, state = (update or tx.update)(grad, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def flatten(tree):
    return np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])


def is_in_domain(domain, params, tolerance=1e-5):
    w = flatten(params)
    match domain:
        case mg.Ball():
            return np.linalg.norm(w) <= domain.radius * (1 + tolerance)
        case mg.Box():
            return np.all((domain.lower - tolerance <= w) & (w <= domain.upper + tolerance))
        case mg.Simplex():
            return w.min() >= 0 and abs(w.sum() - 1) <= tolerance
        case mg.PredictionBound():
            return abs(w.sum()) <= domain.limit * (1 + tolerance)
    return np.isfinite(w).all()
