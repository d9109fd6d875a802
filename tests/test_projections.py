"""Projections in a slave's norm, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metagrad_optax as mg
from metagrad_optax.domains.prediction_bound import Slab
from metagrad_optax.preconditioners.full import FullPreconditioner
from tests import reference

SIZE, SLAVE_COUNT = 12, 40
FEATURES = np.linspace(-1, 2, SIZE)
LOWER, UPPER = np.linspace(-1, 0, SIZE), np.linspace(0.1, 2, SIZE)
DOMAINS = {
    "ball": (lambda: mg.Ball(1.5), reference.make_ball(1.5)),
    "box": (
        lambda: mg.Box(jnp.asarray(LOWER), jnp.asarray(UPPER)),
        reference.make_box(LOWER, UPPER),
    ),
    "simplex": (mg.Simplex, reference.make_simplex()),
    "bound": (lambda: Slab(0.7, jnp.asarray(FEATURES)), reference.make_prediction_bound(0.7)),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_projection_matches_scipy(name, dtype, rng):
    make_domain, (project, _) = DOMAINS[name]
    condition_number = 1e3 if dtype == np.float64 else 20
    axes = np.linalg.qr(rng.normal(size=(SLAVE_COUNT, SIZE, SIZE)))[0]
    factors = np.geomspace(1, 1 / condition_number, SIZE)[:, None] * axes
    points = rng.normal(size=(SLAVE_COUNT, SIZE)) * np.geomspace(0.01, 5, SLAVE_COUNT)[:, None]
    state = (
        FullPreconditioner().init(SLAVE_COUNT, SIZE, dtype)._replace(factors=jnp.asarray(factors))
    )
    projected = jax.jit(
        lambda p, s: make_domain().project_slaves(jnp.zeros(SIZE), p, FullPreconditioner(), s)
    )(points, state)
    expected = [project(w, F.T @ F, FEATURES) for w, F in zip(points, factors, strict=True)]
    np.testing.assert_allclose(projected, expected, atol=1e-7 if condition_number > 20 else 5e-3)


@pytest.mark.parametrize("name", ["ball", "box", "simplex"])
def test_a_nearly_singular_covariance_still_projects_inside(name, rng):
    domain = DOMAINS[name][0]()
    axes = np.linalg.qr(rng.normal(size=(SLAVE_COUNT, SIZE, SIZE)))[0]
    factors = jnp.asarray(np.geomspace(1, 1e-5, SIZE)[:, None] * axes)
    points = jnp.asarray(rng.normal(size=(SLAVE_COUNT, SIZE)))
    state = FullPreconditioner().init(SLAVE_COUNT, SIZE, np.float32)._replace(factors=factors)
    assert (
        domain.measure_violation(
            domain.project_slaves(jnp.zeros(SIZE), points, FullPreconditioner(), state)
        ).max()
        < 1e-5
    )


def test_decompositions_are_conditional():
    """Decompositions may appear inside loops and branches, never at the top level of a step."""

    def list_unconditional_primitives(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for key in {"jaxpr", "call_jaxpr"} & set(equation.params):
                yield from list_unconditional_primitives(equation.params[key])

    w = jnp.zeros(40)
    for tx in (
        mg.metagrad_full(mg.Box(-1, 1)),
        mg.metagrad_sketch(mg.Ball(1)),
        mg.metagrad(rank=4),
    ):
        jaxpr = jax.make_jaxpr(tx.update)(w, tx.init(w), w)
        assert "cholesky" in str(jaxpr) or "svd" in str(jaxpr)
        assert not {"svd", "eigh", "cholesky"} & set(list_unconditional_primitives(jaxpr))
