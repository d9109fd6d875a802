"""The behaviour that Optax users rely on, checked for every transformation."""

import functools
import inspect
import itertools
import re

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad_optax as mg
from tests.meshes import make_cpu_mesh
from tests.optimizers import (
    flatten,
    is_in_domain,
    make_gradients,
    make_params,
    normalize_to_simplex,
    parametrize_cases,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")
STEP_COUNT = 8


def list_types(tree):
    return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]


@parametrize_cases()
def test_signature(case):
    tx, params = case.factory(**case.options), make_params()
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert "params" in inspect.signature(tx.update).parameters
    tx, (grad,) = case.make(), make_gradients(params, 1)
    state = tx.init(params)
    plain = tx.update(grad, state, params=params)
    chex.assert_trees_all_equal(tx.update(grad, state, params, unknown_keyword="text"), plain)
    if case.factory is mg.metagrad and case.domain is None:
        chex.assert_trees_all_equal(tx.update(grad, state), plain)
    else:
        with pytest.raises(ValueError, match="param"):
            tx.update(grad, state)


@parametrize_cases()
def test_chain_decreases_the_loss_and_stays_in_the_domain(case):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.01), case.make())
    params, grads = make_params(), make_gradients(make_params(), 40)
    state = tx.init(params)
    for grad in grads:
        params, state = run_steps(tx, params, [grad], state)
        assert is_in_domain(case.domain, params)
    assert (flatten(params) - flatten(make_params())) @ sum(map(flatten, grads)) < 0


@parametrize_cases()
def test_an_external_change_to_the_parameters_is_preserved(case):
    tx, grads = case.make(), make_gradients(make_params(), 3)
    params, state = run_steps(tx, make_params(), grads[:1])
    zero = [optax.tree.zeros_like(params)] * 2
    plain, _ = run_steps(tx, params, zero, state)
    # The midpoint with the initial parameters, plus a small shift, is inside every domain.
    moved = jax.tree.map(lambda p, s: (p + s) / 2, params, make_params())
    moved = {"bias": moved["bias"] - 0.16, "weights": moved["weights"] + 0.01}
    changed, _ = run_steps(tx, moved, zero, state)
    np.testing.assert_allclose(
        flatten(changed) - flatten(plain), flatten(moved) - flatten(params), atol=1e-4
    )


@parametrize_cases(lambda case: case.domain is not None)
def test_parameters_moved_outside_are_projected(case):
    tx, grads = case.make(), make_gradients(make_params(), STEP_COUNT)
    params, state = run_steps(tx, make_params(), grads)
    params, _ = run_steps(tx, jax.tree.map(lambda p: p + 5, params), grads[:1], state)
    assert is_in_domain(case.domain, params)


@parametrize_cases()
def test_zero_gradients(case):
    tx, params = (
        case.make(**{"weight_decay": 0.0} if case.factory is mg.metagrad_adamw else {}),
        make_params(),
    )
    if case.factory is mg.tune_learning_rate:
        tx = mg.tune_learning_rate(optax.adam(1.0))
    unchanged, state = run_steps(tx, params, [optax.tree.zeros_like(params)] * 5)
    chex.assert_trees_all_equal(unchanged, params)
    grads = [grad | {"bias": jnp.zeros(())} for grad in make_gradients(params, 4, scale=0.1)]
    after, state = run_steps(tx, params, grads, state)
    assert np.isfinite(flatten((after, state))).all()
    assert not np.array_equal(after["weights"], params["weights"])
    if not isinstance(case.domain, mg.Simplex | mg.PredictionBound):
        assert after["bias"] == params["bias"]


@parametrize_cases()
def test_extreme_gradients(case):
    tx, typical = case.make(), make_gradients(make_params(), STEP_COUNT)
    spike = [*typical, *make_gradients(make_params(), 1, 1e6), *typical]
    badly_scaled = [grad | {"bias": grad["bias"] * 1e9} for grad in typical]
    tiny, huge = (
        make_gradients(make_params(), STEP_COUNT, 1e-25),
        make_gradients(make_params(), STEP_COUNT, 1e20),
    )
    for grads in (tiny, huge, spike, badly_scaled, tiny + huge + tiny):
        params, state = run_steps(tx, make_params(), grads)
        assert is_in_domain(case.domain, params)
        assert not np.isnan(flatten(state)).any()


@parametrize_cases(lambda case: not case.untuned)
@pytest.mark.parametrize("scale", [2.0**-83, 2.0**66])
def test_the_scale_of_the_gradients_has_no_effect(case, scale):
    tx = case.make()
    scaled, _ = run_steps(tx, make_params(), make_gradients(make_params(), STEP_COUNT, scale))
    chex.assert_trees_all_close(
        scaled,
        run_steps(tx, make_params(), make_gradients(make_params(), STEP_COUNT))[0],
        atol=1e-4,
    )


@parametrize_cases()
def test_a_non_finite_gradient_gives_non_finite_updates(case):
    tx, grads = case.make(), make_gradients(make_params(), 4)
    for step_count, value in itertools.product((0, 4), (np.inf, np.nan)):
        params, state = run_steps(tx, make_params(), grads[:step_count])
        updates, _ = tx.update(grads[0] | {"bias": jnp.float32(value)}, state, params)
        assert not np.isfinite(flatten(updates)).all()


@parametrize_cases()
def test_multi_steps_and_apply_if_finite(case):
    """Both wrappers are in one test, so that the update is compiled once."""
    tx = optax.apply_if_finite(optax.MultiSteps(case.make(), 2), 5)
    update, grads = jax.jit(tx.update), make_gradients(make_params(), 4)
    repeated = [grad for grad in grads for _ in range(2)]
    params, state = run_steps(tx, make_params(), repeated, update=update)
    chex.assert_trees_all_close(params, run_steps(case.make(), make_params(), grads)[0], atol=1e-5)

    # The NaN comes in the micro-step that would call the optimizer.
    repeated.insert(5, grads[0] | {"bias": jnp.float32(np.nan)})
    other_params, other_state = run_steps(tx, make_params(), repeated, update=update)
    chex.assert_trees_all_equal(
        (other_params, other_state.inner_state), (params, state.inner_state)
    )


@parametrize_cases()
@pytest.mark.parametrize(
    ("narrow", "x64"), [(jnp.bfloat16, False), (jnp.float16, False), ("f4", True)]
)
def test_dtypes(case, narrow, x64):
    with jax.enable_x64(x64):
        tx, params = case.make(), make_params(narrow)
        initial_state = tx.init(params)
        updates, state = jax.eval_shape(tx.update, params, initial_state, params)
    assert {leaf.dtype for leaf in jax.tree.leaves(updates)} == {np.dtype(narrow)}
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(initial_state)} <= {"float32", "int32"}
    assert list_types(state) == list_types(initial_state)


@parametrize_cases()
def test_bfloat16_follows_float32(case):
    tx, grads = case.make(), make_gradients(make_params(jnp.bfloat16), 80)
    narrow, _ = run_steps(tx, make_params(jnp.bfloat16), grads)
    wide, _ = run_steps(tx, make_params(), optax.tree.cast(grads, jnp.float32))
    assert is_in_domain(case.domain, narrow, tolerance=0.02)
    distance = np.linalg.norm(flatten(wide) - flatten(make_params()))
    assert np.linalg.norm(flatten(narrow) - flatten(wide)) < 0.2 * distance


@parametrize_cases()
def test_lowers_for_accelerators_at_the_highest_precision(case):
    tx, params = case.make(), make_params()
    exported = jax.export.export(jax.jit(tx.update), platforms=["cuda", "tpu"])
    text = exported(params, tx.init(params), params).mlir_module()
    assert "callback" not in text
    assert not re.search(r"\bf64\b|xf64", text)
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot" in line)


@parametrize_cases()
def test_one_compilation_with_donation(case, compilations):
    tx, params, grads = case.make(), make_params(), make_gradients(make_params(), 3)
    expected, _ = run_steps(tx, params, grads)
    compilations.clear()
    run_steps(tx, params, grads)
    assert not compilations

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grad):
        return run_steps(tx, params, [grad], state)

    state = tx.init(params)
    for grad in grads:
        params, state = step(params, state, grad)
    assert len(compilations) == 1
    chex.assert_trees_all_close(params, expected, atol=1e-5)


@parametrize_cases()
def test_inject_hyperparams(case):
    has_decay = "weight_decay" in inspect.signature(case.factory).parameters
    static_args = [name for name in ("rank", "mask") if name in case.options]
    schedules = {"weight_decay": optax.constant_schedule(0.1)} if has_decay else {}
    tx = case.make(lambda factory: optax.inject_hyperparams(factory, static_args), **schedules)
    params, grads = make_params(), make_gradients(make_params(), 4)
    jax.eval_shape(tx.update, params, tx.init(params), params)  # Traces the hyperparameters.
    plain_tx = case.make(**dict.fromkeys(schedules, jnp.float32(0.1)))
    chex.assert_trees_all_close(
        run_steps(tx, params, grads)[0], run_steps(plain_tx, params, grads)[0], atol=1e-5
    )


@parametrize_cases()
def test_frozen_none_and_empty_leaves(case):
    params = make_params() | {"frozen": jnp.asarray([0.1, 7.0]), "none": None}
    params["empty"] = jnp.ones((0, 2))
    grads = make_gradients(params, 4)
    labels = {"bias": "on", "weights": "on", "empty": "on", "none": None, "frozen": "off"}
    transforms = {"on": case.make(), "off": optax.set_to_zero(), "unused": case.make()}
    result, _ = run_steps(optax.partition(transforms, labels), params, grads)
    plain_grads = [{key: grad[key] for key in make_params()} for grad in grads]
    expected, _ = run_steps(case.make(), make_params(), plain_grads)
    chex.assert_trees_all_equal(result["frozen"], params["frozen"])
    chex.assert_trees_all_close(result, params | expected, atol=1e-6)


@parametrize_cases()
def test_tree_map_params_finds_the_leaves_shaped_like_parameters(case):
    tx, params, matches = case.make(), make_params(), []

    def check_leaf(leaf, param):
        matches.append(leaf.shape[: param.ndim] == param.shape)
        return leaf

    optax.tree.map_params(tx, check_leaf, tx.init(params), params)
    assert all(matches)
    assert bool(matches) == case.leafwise


@parametrize_cases()
def test_the_structure_does_not_depend_on_sizes(case):
    small, large = (jax.eval_shape(case.make().init, jnp.ones(n) / n) for n in (1, 700))
    assert jax.tree.structure(small) == jax.tree.structure(large)


@parametrize_cases()
def test_shapes(case):
    tx = case.make()
    params = {"scalar": jnp.float32(0.5), "none": None, "empty": jnp.ones((0, 2))}
    params["matrix"] = jnp.full((11, 2), 1 / 44, jnp.float32)
    updates, _ = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    for dtype in (int, complex):
        with pytest.raises(TypeError, match="floating"):
            tx.init(jnp.ones(1, dtype))


@parametrize_cases()
def test_a_checkpoint_resumes_exactly(case):
    tx, grads = case.make(), make_gradients(make_params(), STEP_COUNT)
    params, state = run_steps(tx, make_params(), grads[:5])
    assert all(leaf.size for leaf in jax.tree.leaves(state))
    loaded = flax.serialization.from_bytes(
        tx.init(make_params()), flax.serialization.to_bytes(state)
    )
    chex.assert_trees_all_equal(
        run_steps(tx, params, grads[5:], loaded), run_steps(tx, make_params(), grads)
    )


@parametrize_cases(lambda case: "num_slaves" in inspect.signature(case.factory).parameters)
def test_a_state_with_another_slave_count_is_rejected(case):
    state = case.make(num_slaves=5).init(make_params())
    with pytest.raises(ValueError, match="num_slaves"):
        case.make().update(make_params(), state, make_params())


@parametrize_cases()
def test_lookahead_resets_the_state(case):
    tx = optax.lookahead(case.make(), sync_period=3, slow_step_size=0.5, reset_state=True)
    params = optax.LookaheadParams.init_synced(make_params())
    after, state = run_steps(tx, params, make_gradients(make_params(), STEP_COUNT))
    assert is_in_domain(case.domain, after.fast)
    assert np.isfinite(flatten(state)).all()
    assert list_types(state) == list_types(tx.init(params))


@parametrize_cases()
def test_tree_get_finds_one_count(case):
    tx = case.make()
    counts = optax.tree.get_all_with_path(tx.init(make_params()), "count")
    # The tuner holds its base optimizer's state, and so that optimizer's count.
    assert len(counts) == (case.untuned and case.factory is not mg.metagrad)


@parametrize_cases()
def test_strict_modes(case):
    tx, params = case.make(), make_params(jnp.bfloat16)
    for mode in (jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")):
        with mode:
            updates, _ = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
        chex.assert_trees_all_equal_shapes(updates, params)


@parametrize_cases(lambda case: case.untuned)
def test_fine_tuning_does_not_increase_the_loss(case, rng):
    X, optimum = rng.normal(size=(30, 32, 16)), 0.01 * rng.normal(size=16)
    y = X @ optimum + 0.01 * rng.normal(size=(30, 32))

    def loss(w, batch):
        return jnp.mean((batch[0] @ w - batch[1]) ** 2)

    params = jnp.asarray(optimum + 0.001 * rng.normal(size=16))
    run = mg.run_online(case.make(), loss, params, (X, y))
    assert not np.array_equal(run.params, params)
    assert run.losses.max() < 4e-4 < np.mean(y**2) / 2


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def run_scan(tx, params, state, grads):
    def step(carry, grad):
        return run_steps(tx, carry[0], [grad], carry[1]), None

    return jax.lax.scan(step, (params, state), grads)[0][0]


def make_independent_runs(tx, run_count):
    """Returns stacked initial parameters, gradients of several scales, and the loops' results."""
    streams = [make_gradients(make_params(), STEP_COUNT, 10.0**i, i) for i in range(run_count)]
    expected = stack_trees([run_steps(tx, make_params(), grads)[0] for grads in streams])
    return (
        stack_trees([make_params()] * run_count),
        stack_trees(map(stack_trees, streams)),
        expected,
    )


@parametrize_cases()
def test_vmap_and_scan_equal_loops(case):
    tx = case.make()
    params, grads, expected = make_independent_runs(tx, 3)
    run = jax.vmap(lambda params, grads: run_scan(tx, params, tx.init(params), grads))
    chex.assert_trees_all_close(jax.jit(run)(params, grads), expected, atol=2e-4)


@parametrize_cases(mark=pytest.mark.exhaustive)
@pytest.mark.parametrize("init", ["inside", pytest.param("outside", marks=pytest.mark.slow)])
def test_one_learner_per_device_under_shard_map_equals_loops(case, init, default_cpu):
    tx, mesh = case.make(), make_cpu_mesh(device=2)
    params, grads, expected = make_independent_runs(tx, 2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("device"), out_specs=jax.P("device"))
    def run(*arguments):
        params, state, grads = jax.tree.map(lambda x: x[0], arguments)
        result = run_scan(tx, params, tx.init(params) if state is None else state, grads)
        return jax.tree.map(lambda x: x[None], result)

    state = stack_trees([tx.init(make_params())] * 2) if init == "outside" else None
    chex.assert_trees_all_close(run(params, state, grads), expected, atol=2e-4)


@pytest.mark.parametrize("factory", [mg.metagrad, mg.metagrad_full, mg.metagrad_coordinate])
def test_grad_through_shard_map_with_a_domain_per_device(factory):
    mesh = make_cpu_mesh(device=2)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("device"), out_specs=jax.P("device"))
    def run(grads, bounds):
        tx, params = factory(mg.Box(-bounds[0], bounds[0])), 0 * grads[0]
        return run_scan(tx, params, tx.init(params), grads)

    compute_gradient = jax.grad(lambda grads: run(grads, jnp.ones(2)).sum())
    assert jax.eval_shape(compute_gradient, jnp.ones((8, 3))).shape == (8, 3)


@parametrize_cases()
def test_replicated_and_varying_values_mix_under_shard_map(case):
    """One replicated state is updated by per-device gradients, and by their mean in a scan."""
    tx, mesh = case.make(), make_cpu_mesh(device=2)
    params, specs = make_params(), (jax.P("device"), jax.P())

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P("device")), out_specs=specs)
    def run(params, state, grads):
        updates, _ = tx.update(jax.tree.map(lambda x: x[0], grads), state, params)
        return updates["weights"], run_scan(tx, params, state, jax.lax.pmean(grads, "device"))

    updates, result = jax.eval_shape(run, params, tx.init(params), stack_trees([params] * 2))
    assert updates.shape == (32,)
    chex.assert_trees_all_equal_shapes(result, params)


@parametrize_cases(mark=pytest.mark.exhaustive)
@pytest.mark.slow
def test_gradients_through_steps_are_finite(case):
    tx = case.make()

    def loss(params, row):
        return optax.tree.norm(jax.tree.map(lambda p: p - row, params), squared=True)

    def compute_final_loss(targets):
        params = normalize_to_simplex({"a": jnp.arange(1.0, 4.0), "b": jnp.ones(())})
        return loss(mg.run_online(tx, loss, params, targets).params, 0.3)

    gradient = jax.jit(jax.grad(compute_final_loss))(jnp.asarray([0.3, 3.0, 2.0, 4.0, -1.0, 2.0]))
    assert np.isfinite(gradient).all()
    assert gradient.any()
