"""The learning-rate tuner. test_contract.py has what all optimizers share."""

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad_optax as mg
from metagrad_optax.algorithms.lr_tuner import slope_statistics
from tests import reference_tuner
from tests.tuner_helpers import COSINE, fit_teacher, make_network, scan_updates

parametrize_factories = pytest.mark.parametrize(
    "factory", [mg.metagrad_adamw, mg.metagrad_soap, mg.metagrad_muon]
)
KNOWN_LIMIT = pytest.mark.xfail(strict=True, reason="listed in docs/networks.md as a limit")
WEIGHTS = np.array([1, -2, 0.5, 3, -1])
FEATURES = np.random.default_rng(0).normal(size=(20_000, 5)).astype("f4")
TARGETS = FEATURES @ WEIGHTS + np.random.default_rng(1).normal(size=20_000)


def make_noisy_gradients(step_count, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [
        (0.3 + rng.normal(size=(step_count, 3, 2))).astype(dtype),
        (50 * rng.normal(size=(step_count, 4))).astype(dtype),
    ]


def make_ones(grads):
    return [np.ones_like(stack[0]) for stack in grads]


def fit_rows(tx, targets, start=0.0, constrain=lambda w: w, dtype="f4", shape=(5,)):
    """Returns the weights after one pass over FEATURES, a row at a time, and the state."""

    def take_step(carry, row):
        weights, state = carry
        grad = 2 * (row[0] @ weights.ravel() - row[1]) * row[0]
        update, state = tx.update(grad.astype(dtype).reshape(shape), state, weights)
        return (constrain(optax.apply_updates(weights, update)), state), None

    weights = jnp.full(shape, start, dtype)
    rows = FEATURES[: len(targets)], targets.astype("f4")
    (weights, state), _ = jax.lax.scan(take_step, (weights, tx.init(weights)), rows)
    return np.asarray(mg.eval_params(state, weights), float).ravel(), state


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-3), (np.float64, 1e-8)])
@pytest.mark.parametrize("average", [False, True])
def test_equals_a_numpy_transcription(dtype, tolerance, average):
    multipliers = np.r_[np.full(400, 0.5), np.linspace(0.6, 1, 10), np.linspace(0.9, 0, 30)]
    grads = make_noisy_gradients(len(multipliers), dtype)
    grads[0] += 100  # This leaf moves far enough for its own exponent to count.
    grads[1][20] *= 1000
    grads[0][300:360] *= np.cos(np.arange(60) / 10)[:, None, None]  # Gradients that rotate.
    for stack in grads:  # Exact gradients that oscillate.
        stack[360:] = (-0.99) ** np.arange(80).reshape(-1, *[1] * (stack.ndim - 1)) * stack[359]
    with jax.enable_x64(dtype == np.float64):
        tx = mg.tune_learning_rate(
            optax.sgd(1.0), lambda t: jnp.asarray(multipliers)[t], average=average
        )
        updates, state = jax.device_get(scan_updates(tx, make_ones(grads), grads))
    assert state.rate_state.max_displacements[0] > 2
    assert state.rate_state.statistics.rotation_count > 1
    expected = list(reference_tuner.generate_updates(1.0, grads, multipliers, average))
    for index, stack in enumerate(updates):
        reference = np.array([leaves[index] for leaves in expected])
        np.testing.assert_allclose(stack, reference, tolerance, tolerance * np.abs(stack).mean())


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.3, "mask": [True, False], "b1": 0.5, "eps": 0.1, "nesterov": False},
        {"weight_decay": lambda t: 0.1 * t, "b2": 0.9, "eps_root": 0.2},
    ],
)
def test_the_update_is_adamw_at_the_effective_rate(options, monkeypatch):
    monkeypatch.setattr("metagrad_optax.algorithms.lr_tuner.rates.SHRINKAGE", 0.0)
    grads = make_noisy_gradients(4)
    tx = mg.metagrad_adamw(lambda t: 0.5**t, rate_scale=[0.1, 1.0], **options)
    adamw = optax.adamw(1.0, **{"b2": 0.99, "nesterov": True} | options)
    with jax.disable_jit():  # A compiled step would keep the patched constant.
        params = make_ones(grads)
        state, adamw_state = tx.init(params), adamw.init(params)
        for grad in map(list, zip(*grads, strict=True)):
            updates, state = tx.update(grad, state, params)
            steps, adamw_state = adamw.update(grad, adamw_state, params)
            expected = optax.tree.mul(mg.effective_rates(state), steps)
            chex.assert_trees_all_close(updates, expected, rtol=1e-5)
            params = optax.apply_updates(params, updates)
    chex.assert_trees_all_close(
        mg.learned_rates(state), optax.tree.scale(8, mg.effective_rates(state))
    )


def test_rates_are_read_through_a_partition_of_several_tuners():
    params = {name: jnp.full((2, 2), size) for name, size in (("a", 1.0), ("b", 0.1), ("c", 1.0))}
    parts = {"a": mg.metagrad_adamw(), "b": mg.metagrad_adamw(), "c": optax.adam(0.1)}
    tx = optax.partition(parts, {name: name for name in params})
    rates = mg.effective_rates(tx.update(params, tx.init(params), params)[1])
    np.testing.assert_allclose(rates["a"], 10 * rates["b"], rtol=1e-5)
    assert rates["a"] > 0
    assert rates["c"] == optax.MaskedNode()
    with pytest.raises(ValueError, match="found 0"):
        mg.learned_rates(parts["c"].init(params))
    with pytest.raises(ValueError, match="found 2"):
        mg.learned_rates([parts["a"].init(params)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "base", [optax.sgd, optax.adam, optax.lion, optax.contrib.muon], ids=lambda f: f.__name__
)
def test_comes_close_to_the_best_rate_of_its_base(base):
    def compute_final_loss(tx):
        return fit_teacher(tx, make_network(1), make_network(2))[0][-20:].mean()

    def compute_loss_at_rate(rate):
        schedule = optax.scale_by_schedule(lambda t: rate * COSINE(t))
        return compute_final_loss(optax.chain(base(1.0), schedule))

    best = np.nanmin(jax.vmap(compute_loss_at_rate)(jnp.logspace(-3, 0, 7)))
    assert compute_final_loss(mg.tune_learning_rate(base(1.0), COSINE)) < 2 * best


@parametrize_factories
def test_trains_with_no_schedule(factory):
    losses = fit_teacher(factory(), make_network(1), make_network(2))[0]
    assert losses[-20:].mean() < 0.01 * losses[0]


@pytest.mark.parametrize("base", [optax.sgd, optax.adam], ids=lambda f: f.__name__)
def test_converges_on_rosenbrocks_function_without_params(base):
    tx = mg.tune_learning_rate(base(1.0))
    compute_gradient = jax.grad(lambda w: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2)

    def take_step(_, carry):
        updates, state = tx.update(compute_gradient(carry[0]), carry[1])
        return carry[0] + updates, state

    point, _ = jax.lax.fori_loop(0, 30_000, take_step, (jnp.zeros(2), tx.init(jnp.zeros(2))))
    np.testing.assert_allclose(point, 1, atol=0.03)


def test_the_scale_of_the_base_does_not_matter():
    tx = mg.tune_learning_rate(optax.sgd(1.0), COSINE)
    (small, _, low), (large, _, high) = (
        fit_teacher(tx, make_network(1), make_network(2), 2.0**k) for k in (-10, 40)
    )
    np.testing.assert_allclose(small[:50], large[:50], rtol=1e-3)
    assert max(small[-20:].mean(), large[-20:].mean()) < 0.03 * small[0]
    ratio = mg.learned_rates(low)["hidden"] / mg.learned_rates(high)["hidden"]
    np.testing.assert_allclose(ratio, 2.0**50, rtol=0.1)


def test_fine_tuning_does_not_destroy_small_weights():
    teacher = make_network(2, scale=1e-2)
    nearby = jax.tree.map(jnp.add, teacher, make_network(3, scale=1e-4))
    losses = fit_teacher(mg.metagrad_adamw(COSINE), nearby, teacher)[0]
    assert losses.max() < 3 * losses[0]
    assert losses[-20:].mean() < 0.1 * losses[0]


def test_weights_loaded_after_init_set_the_prior():
    tx, params = mg.metagrad_adamw(COSINE), make_network(1, scale=0.05)
    states = tx.init(params), tx.init(make_network(3, scale=1.0))
    expected, losses = (fit_teacher(tx, params, make_network(2), state=x)[0] for x in states)
    np.testing.assert_allclose(losses, expected, rtol=1e-3)


def test_only_the_shape_of_a_schedule_matters():
    def compute_losses(peak):
        tx = mg.metagrad_adamw(lambda t: peak * COSINE(t))
        return fit_teacher(tx, make_network(1), make_network(2))[0]

    expected, losses = jax.lax.map(compute_losses, jnp.array([1, 2.0**-12]))
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert expected[-20:].mean() < 0.01 * expected[0]


def test_a_lower_multiplier_shortens_the_steps_and_zero_stops_them():
    grads = make_noisy_gradients(60)

    def compute_step_sizes(later_value):
        tx = mg.metagrad_adamw(lambda t: 3e-4 * jnp.where(t < 50, 1, later_value))
        return jnp.abs(scan_updates(tx, make_ones(grads), grads)[0][0]).mean((1, 2))

    whole, tenth, frozen = jax.lax.map(compute_step_sizes, jnp.array([1, 0.1, 0]))
    assert np.all((tenth[51:] > 0) & (tenth[51:] < 0.2 * whole[51:]))
    assert frozen[49] > 0
    assert not np.any(frozen[50:])
    assert not np.any(scan_updates(mg.metagrad_adamw(0.0), make_ones(grads), grads)[0][0])


@pytest.mark.parametrize("rate_scale", [0.1, {"hidden": 0.1, "bias": 0.1, "output": 1.0}])
def test_rate_scale_has_a_lasting_effect(rate_scale):
    def compute_last_rate(rate_scale):
        tx = mg.metagrad_adamw(rate_scale=rate_scale)
        return mg.effective_rates(fit_teacher(tx, make_network(1), make_network(2))[2])["hidden"]

    assert 0.03 < compute_last_rate(rate_scale) / compute_last_rate(1.0) < 0.2


@parametrize_factories
def test_idle_rows_do_not_move(factory, rng):
    grads = rng.normal(1, size=(600, 6, 4)).astype("f4")
    grads[200:, :3] = 0
    updates, _ = scan_updates(factory(), jnp.ones((6, 4)), grads)
    assert np.abs(updates[:200, :3].sum(0)).mean() > 0.5
    assert np.abs(updates[500:, :3]).sum(0).max() < 1e-6  # Adam's momentum has decayed.


@pytest.mark.parametrize("factor", [0.0, 0.1])
def test_a_later_transformation_on_one_layer_does_not_stop_the_others(factor):
    later = optax.masked(optax.scale(factor), {"hidden": True, "bias": True, "output": False})

    def compute_final_loss(tx):
        return fit_teacher(optax.chain(tx, later), make_network(1), make_network(2))[0][-20:].mean()

    adam = jax.vmap(lambda rate: compute_final_loss(optax.adam(lambda t: rate * COSINE(t))))
    assert (
        compute_final_loss(mg.metagrad_adamw(COSINE)) < 1.25 * adam(jnp.array([0.01, 0.03])).min()
    )


def test_a_run_continues_from_an_adamw_checkpoint():
    adamw, tx, teacher = optax.adamw(lambda _: 0.01), mg.metagrad_adamw(COSINE), make_network(2)
    before, params, saved = fit_teacher(adamw, make_network(1), teacher)
    checkpoint = flax.serialization.msgpack_restore(flax.serialization.to_bytes(saved))
    state = mg.upgrade_state(checkpoint, tx.init(params))
    chex.assert_trees_all_equal(state.base_state[0], saved[0])
    after = fit_teacher(tx, params, teacher, state=state)[0]
    assert after[:40].mean() < 1.05 * before[-40:].mean()
    assert after[-40:].mean() < 0.7 * before[-40:].mean()
    with pytest.raises(ValueError, match="another base"):
        mg.upgrade_state(checkpoint, mg.metagrad_soap().init(params))


@parametrize_factories
@pytest.mark.parametrize("scale", [1, 100])
def test_converges_on_exact_gradients_after_an_overshoot(factory, scale):
    tx, optimum = factory(optax.cosine_decay_schedule(1.0, 1000)), scale * jnp.array([30.0, -10.0])

    def take_step(_, carry):
        updates, state = tx.update(carry[0] - optimum, carry[1], carry[0])
        return carry[0] + updates, state

    point, state = jax.lax.fori_loop(0, 1000, take_step, (jnp.zeros(2), tx.init(jnp.zeros(2))))
    np.testing.assert_allclose(mg.eval_params(state, point), optimum, rtol=1e-4)


@pytest.mark.parametrize(("deviation", "scale"), [(0.5, 0.5), (0.05, 0.125), (1e-3, 9e-3)])
def test_a_small_initialisation_raises_the_prior_but_not_the_first_rate(deviation, scale):
    params, tx = jnp.full((64, 16), deviation), mg.metagrad_adamw(average=True)
    state = tx.init(params)
    np.testing.assert_allclose(state.rate_state.weight_scale, scale, rtol=1e-5)
    rate = mg.learned_rates(tx.update(params, state, params)[1])
    np.testing.assert_allclose(rate, 0.05**2 * deviation / 7 / 1.01**0.25, rtol=1e-5)


@parametrize_factories
def test_a_loss_with_no_minimum_does_not_overflow(factory):
    grads = [np.ones((20_000, 2, 2), "f4")]
    (updates,), _ = scan_updates(factory(), make_ones(grads), grads)
    assert np.all(np.isfinite(updates))


@parametrize_factories
@pytest.mark.parametrize("row", [0, 1, 2000])
@pytest.mark.slow
def test_recovers_from_an_outlier(factory, row):
    weights, _ = fit_rows(factory(), np.where(np.arange(len(TARGETS)) == row, 1e6, TARGETS))
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.3)


@parametrize_factories
@pytest.mark.parametrize("factor", [-1, 30])
def test_follows_a_change_late_in_the_run(factory, factor):
    is_late = np.arange(len(TARGETS)) > 8000
    weights, _ = fit_rows(factory(), TARGETS + is_late * (factor - 1) * (FEATURES @ WEIGHTS))
    np.testing.assert_allclose(weights / factor, WEIGHTS, atol=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_a_displacement_that_points_uphill_does_not_stop_training(seed):
    """The best weights move to the other side of the initial ones."""
    is_late, rng = np.arange(len(TARGETS)) > 4000, np.random.default_rng(seed)
    new = rng.normal(size=5) - rng.uniform(0.3, 1) * WEIGHTS
    weights, _ = fit_rows(mg.metagrad_soap(), TARGETS + is_late * (FEATURES @ (new - WEIGHTS)))
    np.testing.assert_allclose(weights, new, atol=0.15)


def test_sgd_finds_its_rate_from_single_rows():
    weights, _ = fit_rows(mg.tune_learning_rate(optax.sgd(1.0)), TARGETS[:1000])
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.3)


@parametrize_factories
@pytest.mark.parametrize(("start", "scale"), [(0.0, 1e4), (1e-6, 1.0)])
@pytest.mark.slow
def test_weights_far_smaller_than_their_optimum_reach_it(factory, start, scale):
    weights, _ = fit_rows(factory(), scale * TARGETS, start, shape=(5, 1))
    np.testing.assert_allclose(weights / scale, WEIGHTS, atol=0.3)


@pytest.mark.parametrize(
    "average",
    [True, pytest.param(False, marks=KNOWN_LIMIT)],
)
def test_an_optimum_far_smaller_than_the_default_scale_is_resolved(average):
    weights, _ = fit_rows(mg.metagrad_adamw(average=average), 0.01 * TARGETS)
    np.testing.assert_allclose(100 * weights, WEIGHTS, atol=0.3)


@pytest.mark.parametrize(("dtype", "start"), [("f4", 1e3), ("bfloat16", 1.0)])
def test_starts_although_the_first_steps_are_lost_in_rounding(dtype, start):
    targets = TARGETS + start * FEATURES.sum(1)
    weights, _ = fit_rows(mg.metagrad_adamw(), targets, start, dtype=dtype)
    np.testing.assert_allclose(weights - start, WEIGHTS, atol=0.3)


@parametrize_factories
def test_steps_that_are_undone_do_not_raise_the_rate(factory):
    weights, state = fit_rows(factory(), TARGETS, constrain=lambda w: w.clip(-0.2, 0.2))
    np.testing.assert_allclose(weights, 0.2 * np.sign(WEIGHTS), atol=0.06)
    assert mg.learned_rates(state) < 0.02


@pytest.mark.parametrize("factory", [mg.metagrad_soap, mg.metagrad_muon])
def test_a_matrix_base_finds_the_optimum_in_a_box(factory, rng):
    target = rng.normal(size=(8, 6)).astype("f4")
    tx, params = factory(), jnp.asarray(0.1 * rng.normal(size=(8, 6)), "f4")

    def take_step(carry, noise):
        updates, state = tx.update(carry[0] - target + noise, carry[1], carry[0])
        return ((carry[0] + updates).clip(-0.5, 0.5), state), None

    noise = 0.1 * rng.normal(size=(1000, 8, 6)).astype("f4")
    (params, state), _ = jax.lax.scan(take_step, (params, tx.init(params)), noise)
    assert np.abs(mg.eval_params(state, params) - target.clip(-0.5, 0.5)).mean() < 0.025


def compute_factors_under_pure_noise():
    """Returns the last rate over the prior, for each of 16 seeds."""
    grads = np.random.default_rng(0).normal(size=(16, 1000, 6, 5)).astype("f4")
    tx = mg.metagrad_adamw(COSINE)
    states = jax.vmap(lambda stack: scan_updates(tx, jnp.ones((6, 5)), stack)[1])(grads)
    return states.rate_state.last_rates / 0.05


def test_pure_noise_does_not_raise_the_rate_far_above_the_prior():
    assert 0.1 < compute_factors_under_pure_noise().max() < 3


@KNOWN_LIMIT
def test_pure_noise_moves_every_rate_towards_the_prior():
    assert compute_factors_under_pure_noise().min() > 0.1  # It starts at 0.05.


def compute_statistics(slopes):
    def add_slope(state, slope):
        return slope_statistics.update(state, slope, jnp.ones(())), None

    return jax.lax.scan(add_slope, slope_statistics.init(np.float32), slopes.astype("f4"))[0]


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_noise_and_growth_are_detected_at_any_scale(rng, size):
    steps, noise = np.arange(1, 3001), size * rng.normal(size=3000)

    def get_noise_level(slopes):
        return slope_statistics.get_noise_level(compute_statistics(slopes))

    def get_increase_weight(slopes):
        return slope_statistics.get_increase_weight(compute_statistics(slopes), 1.0)

    assert get_noise_level(noise) > 0.9
    assert get_noise_level(noise + 100 * size) > 0.9
    assert get_noise_level(size * (-0.999) ** steps) < 0.01
    assert get_increase_weight(noise) > 0.85
    assert get_increase_weight(noise / steps) == 1
    assert get_increase_weight(noise * steps) < 0.4


def test_only_slow_rotation_under_noise_counts_as_a_game(rng):
    noise, rotation = rng.normal(size=3000), np.sin(np.arange(3000) / 20)
    is_early = np.arange(3000) < 300
    for slopes in rotation + 0.1 * noise, np.where(is_early, rotation + 0.1 * noise, noise):
        assert slope_statistics.is_game(compute_statistics(slopes))
    overshoot = noise + 10 * (np.arange(3000) < 40)
    damped = rotation * 0.98 ** np.arange(3000) + 1e-3 * noise
    descent = 0.1 * noise + np.where(np.arange(3000) < 10, 1, -1)
    for slopes in rotation, noise, noise + 0.3, descent, overshoot, damped:
        assert not slope_statistics.is_game(compute_statistics(slopes))


def test_a_game_limits_the_rate_unless_the_weights_move_far(rng):
    grads = np.sin(np.arange(3000) / 20)[:, None, None] + 0.3 * rng.normal(size=(3000, 4, 4))
    tx, params = mg.metagrad_adamw(average=True), jnp.ones((4, 4))
    limit = 0.05 * 2 / 3 / np.sqrt(3)  # The prior, the limit with an average, and the annealing.
    state = scan_updates(tx, params, grads[:1000].astype("f4"))[1]
    assert mg.learned_rates(state) < 1.01 * limit
    grads[1000:] = 1 + 0.3 * rng.normal(size=(2000, 4, 4))
    state = scan_updates(tx, params, grads.astype("f4"))[1]
    assert slope_statistics.is_game(state.rate_state.statistics)
    assert mg.learned_rates(state) > 3 * limit


@pytest.mark.parametrize("noisy", [False, True])
def test_the_average_lags_only_under_noise(rng, noisy):
    """Heavy tails keep the noise level at 1, where the weights are a polynomial in the step."""
    step_count = 400
    grads = [(rng.lognormal(0, 3 * noisy, size=(step_count, 1)) * np.ones(3)).astype("f4")]
    tx = optax.chain(optax.clip(1e9), mg.metagrad_adamw(average=True))
    (updates,), state = scan_updates(tx, [np.zeros(3, "f4")], grads)
    iterates, steps = np.cumsum(np.asarray(updates, float), axis=0), np.arange(1.0, step_count + 2)
    weights = np.prod(steps[:, None] + np.arange(9), axis=1)
    expected = weights[1:] / weights.sum() @ iterates if noisy else iterates[-1]
    np.testing.assert_allclose(mg.eval_params(state, [iterates[-1]])[0], expected, rtol=2e-2)


def test_eval_params_reads_a_partition_and_keeps_dtypes():
    params = {name: jnp.zeros(4, "bfloat16") for name in ("averaged", "plain", "adam")}
    parts = mg.metagrad_adamw(average=True), mg.metagrad_adamw(), optax.adam(0.1)
    tx = optax.partition(dict(zip(params, parts, strict=True)), {name: name for name in params})
    _, state = scan_updates(tx, params, {name: jnp.ones((30, 4), "bfloat16") for name in params})
    result = mg.eval_params(state, params)
    chex.assert_trees_all_equal_dtypes(result, params)
    assert [name for name in result if result[name].any()] == ["averaged"]
    assert mg.eval_params(parts[2].init(params), params)["adam"] is params["adam"]
    with pytest.raises(ValueError, match="averaged"):
        mg.eval_params(state, {"other": jnp.zeros(4)})


def test_eval_params_reads_an_nnx_optimizer(nnx):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, mg.metagrad_muon(), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.ones(3)).sum())(model))
    last_bias = model.bias[...]
    nnx.update(model, mg.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert np.all((last_bias < model.bias[...]) & (model.bias[...] < 0))


def test_eval_params_reads_a_schedule_free_state():
    tx = optax.chain(optax.clip(1.0), optax.contrib.schedule_free_adamw(0.01))
    _, params, state = fit_teacher(tx, make_network(1), make_network(2))
    expected = optax.contrib.schedule_free_eval_params(state[1], params)
    chex.assert_trees_all_close(mg.eval_params(state, params), expected, atol=1e-6)
    assert np.abs(expected["hidden"] - params["hidden"]).max() > 1e-3


@pytest.mark.parametrize(("average", "float_count"), [(False, 3), (True, 4)])
def test_adamw_is_small_and_has_no_control_flow(average, float_count):
    params, tx = {"w": jnp.zeros((256, 256))}, mg.metagrad_adamw(COSINE, average=average)
    state = tx.init(params)
    assert optax.tree.size(state) < (float_count + 0.01) * optax.tree.size(params)
    exported = jax.export.export(jax.jit(tx.update), platforms=["cuda"])(params, state, params)
    for operation in ("case", "if", "while"):
        assert f"stablehlo.{operation}" not in exported.mlir_module()


def test_adamw_stores_no_temporary_as_large_as_a_leaf():
    params, tx = [jnp.ones((256, 256))] * 2, mg.metagrad_adamw(COSINE)

    def take_step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    lowered = jax.jit(take_step, donate_argnums=(0, 1)).lower(params, tx.init(params), params)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < params[0].nbytes


ONES = jnp.ones(2)
SCHEDULE_FREE = optax.contrib.schedule_free_adamw(1.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.tune_learning_rate(optax.adam), TypeError, "Build it at rate 1"),
        (lambda: mg.tune_learning_rate(SCHEDULE_FREE).init(ONES), ValueError, "schedule-free"),
        (lambda: mg.metagrad_adamw(-1.0), ValueError, "`learning_rate` must be non-negative"),
        (lambda: mg.metagrad_adamw(average="yes"), TypeError, "`average` must be"),
        (lambda: mg.metagrad_soap(weight_decay=-1), ValueError, "`weight_decay` must be"),
        (lambda: mg.metagrad_soap(momentum=1.0), ValueError, "`momentum` is a decay"),
        (lambda: mg.metagrad_soap(refresh_period=0), ValueError, "`refresh_period` must be"),
        (lambda: mg.metagrad_muon(iteration_dtype=int), TypeError, "`iteration_dtype` must be"),
        (lambda: scan_updates(mg.metagrad_adamw(eps=1e-40), 0.0, np.zeros(1)), ValueError, "eps"),
        (lambda: mg.metagrad_adamw(b2=1.0), ValueError, "`b2` is a decay"),
        (lambda: mg.metagrad_adamw(weight_decay=np.nan), ValueError, "`weight_decay` must be"),
        (lambda: mg.metagrad_adamw(rate_scale={"a": -1}), ValueError, "`rate_scale` must be"),
        (
            lambda: scan_updates(mg.metagrad_adamw(rate_scale={"a": 1}), [ONES], [jnp.eye(2)]),
            ValueError,
            "tree prefix",
        ),
        (
            lambda: mg.metagrad_adamw().update(ONES, {"displacement": ONES}, ONES),
            ValueError,
            "upgrade_state",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()
