"""Bad input gets an error that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import metagrad_optax as mg
from tests.streams import distance_loss

pytestmark = pytest.mark.usefixtures("quick_compilation")
BALL, BOX, BOUND = mg.Ball(1.0), mg.Box(-1.0, 1.0), mg.PredictionBound(1.0)
W, X, SGD = jnp.zeros(2), np.ones((3, 2)), optax.sgd(0.1)
DATES = pd.DataFrame({"day": pd.to_datetime(["2024-01-01", None, "2024-01-03"])})


def step(tx, grads=W, params=W, **extras):
    return tx.update(grads, tx.init(W), params, **extras)


BAD = [
    ("radius.*positive", lambda: mg.Ball(0)),
    ("radius.*finite", lambda: mg.Ball(np.inf)),
    ("radius.*single number", lambda: mg.Ball("1")),
    ("limit.*positive", lambda: mg.PredictionBound(-1)),
    ("sigma.*positive", lambda: mg.metagrad_full(BALL, sigma=-1)),
    ("sigma.*positive", lambda: mg.metagrad_coordinate(BOX, sigma=np.nan)),
    ("pass `sigma`", lambda: mg.metagrad_full(BOUND)),
    ("weight_decay.*non-negative", lambda: mg.metagrad(weight_decay=-1)),
    ("rank.*positive integer", lambda: mg.metagrad_sketch(BALL, rank=0)),
    ("num_slaves.*positive integer", lambda: mg.squint(num_slaves=2.5)),
    ("static_args='rank'", lambda: optax.inject_hyperparams(mg.metagrad)(rank=2).init(W)),
    ("lower < upper, got lower=1 and upper=-1", lambda: mg.Box(1, -1)),
    ("lower < upper", lambda: mg.metagrad_full(mg.Box([0, 1], [1, 0])).init(W)),
    ("must be finite", lambda: mg.Box(0, np.inf)),
    ("`lower` does not match", lambda: mg.metagrad_coordinate(mg.Box({"a": -1}, 1)).init(W)),
    ("`upper` does not match", lambda: mg.ogd(mg.Box(-1, np.ones(3))).init(W)),
    ("use `metagrad_full` or `metagrad_coordinate`", lambda: mg.metagrad_sketch(BOX)),
    ("use `metagrad_full` or `metagrad_sketch`", lambda: mg.metagrad_coordinate(BALL)),
    ("use `metagrad_full` or `metagrad_sketch`", lambda: mg.ogd(BOUND)),
    ("use `metagrad`", lambda: mg.metagrad_full(None)),
    ("`metagrad_full`", lambda: mg.metagrad(BOUND)),
    ("outside the domain", lambda: mg.metagrad_full(BALL).init(W + 1)),
    ("outside the domain", lambda: mg.metagrad_coordinate(BOX).init(W + 2)),
    ("outside the domain", lambda: mg.squint().init(W)),
    ("outside the domain", lambda: mg.metagrad(optax.projections.projection_simplex).init(W)),
    ("not finite", lambda: mg.metagrad().init(W + np.nan)),
    ("metagrad_sketch", lambda: mg.metagrad_full(BALL).init(jax.ShapeDtypeStruct((10**5,), "f4"))),
    ("do not match the parameters", lambda: step(mg.metagrad(), grads={"w": W})),
    ("do not match the parameters", lambda: step(mg.metagrad_coordinate(BOX), grads=jnp.ones(3))),
    ("state does not match", lambda: step(mg.metagrad(), jnp.ones(3), jnp.ones(3))),
    ("next_features", lambda: step(mg.metagrad_full(BOUND, 1.0), features=W)),
    ("`features` do not match", lambda: step(mg.metagrad(), features=X)),
    ("`value` must be the loss", lambda: step(mg.metagrad(), value=W)),
    ("same length", lambda: mg.run_online(SGD, distance_loss, 0.0, (np.ones(2), np.ones(3)))),
    ("same shapes", lambda: mg.run_online(SGD, jnp.vdot, W, iter([X, np.ones((3, 3))]))),
    ("Row 1 .*too large", lambda: mg.run_online(SGD, distance_loss, 0.0, [1, 2**40])),
    ("rectangular", lambda: mg.run_online(SGD, distance_loss, 0.0, [[1], [1, 2]])),
    ("same length", lambda: mg.run_linear(SGD, X, [1, -1])),
    ("Row 2 .*not finite", lambda: mg.run_linear(SGD, X, [1, 2, 1e39], "squared")),
    ("Row 1 .*not finite", lambda: mg.run_linear(SGD, X, [1, np.nan, -1])),
    ("Row 2 .*not finite", lambda: mg.run_linear(SGD, X, pd.Series(["a", "b", None]))),
    ("two values", lambda: mg.run_linear(SGD, X, [0, 1, 2])),
    ("two values", lambda: mg.run_linear(SGD, iter([(X, [1, 1, 1]), (X, [2, 2, 2])]))),
    ("Unknown loss", lambda: mg.run_linear(SGD, X, [1, 1, 1], "cubic")),
    ("`delta`", lambda: mg.run_linear(SGD, X, [1, 1, 1], "huber", delta=0)),
    ("negative in row 2", lambda: mg.run_linear(SGD, X, [1, 1, -1], "poisson")),
    ("`sample_weight`", lambda: mg.run_linear(SGD, X, [1, 1, 1], sample_weight=[1, -1, 1])),
    (
        "`classes`",
        lambda: mg.run_linear(SGD, iter([(X, [0, 1, 1]), (X, [0, 1, 2])]), None, "softmax"),
    ),
    ("Each chunk", lambda: mg.run_linear(SGD, iter([X]))),
    ("Row 1 .*column 0", lambda: mg.run_linear(SGD, DATES, [1, 1, 1])),
    (
        "Row 1 .*column 0",
        lambda: mg.run_linear(SGD, DATES.to_numpy() - DATES.to_numpy()[0], [1, 1, 1]),
    ),
    ("Row 1 .*not finite", lambda: mg.run_online(SGD, distance_loss, 0.0, DATES["day"])),
    (
        "Row 2 .*not finite",
        lambda: mg.run_online(SGD, distance_loss, 0.0, np.ma.masked_equal([1, 2, 9], 9)),
    ),
    ("Row 2 .*not finite", lambda: mg.run_linear(SGD, X, np.ma.array([0, 1, 1], mask=[0, 0, 1]))),
    ("`quantile`", lambda: mg.run_linear(SGD, X, [1, 1, 1], "quantile", quantile=1)),
    ("`X` and `y`", lambda: mg.run_linear(SGD, X)),
    ("comparator", lambda: mg.run_linear(SGD, X, [1, 1, 1]).regret),
    ("record=True", lambda: mg.regret_bound(mg.run_linear(SGD, X, [1, 1, 1]))),
    ("found 0", lambda: mg.read_master(SGD.init(W))),
]


@pytest.mark.parametrize(("message", "call"), BAD)
def test_bad_input_is_named(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_box_bounds_may_be_trees_prefixes_and_lists():
    params = {"a": jnp.zeros(2), "b": {"c": jnp.zeros(()), "d": jnp.zeros((2, 2))}}
    lower = {"a": [-1, -2], "b": {"c": 0, "d": np.array([-3, -4])}}
    for factory in (mg.metagrad_full, mg.metagrad_coordinate):
        tx = factory(mg.Box(lower, {"a": 1.0, "b": 0.0}))
        run = mg.run_online(tx, lambda w, _: optax.tree.sum(w), params, np.zeros(400))
        ends = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(run.params)])
        np.testing.assert_allclose(ends, [-1, -2, 0, -3, -4, -3, -4], atol=0.3)
