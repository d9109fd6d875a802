"""What is particular to `metagrad_soap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad_optax as mg
from metagrad_optax.algorithms import soap
from metagrad_optax.preconditioners import kronecker
from tests.meshes import make_cpu_mesh
from tests.tuner_helpers import scan_updates, update_recent_mean


def compute_directions(grads, momentum=0.9, refresh_period=10):
    """Returns SOAP's steps at rate 1 for a stack of gradients."""
    base = soap.scale_by_soap(momentum, refresh_period, 2048)
    return np.asarray(scan_updates(base, jnp.zeros_like(grads[0]), grads)[0])


def generate_reference_directions(grads, momentum, refresh_period):
    """Yields the same for a matrix, with the Kronecker product written out."""
    rows, columns = grads.shape[1:]
    grams, bases = [0, 0], [np.eye(rows), np.eye(columns)]
    total, variances = 0, 0
    for t, grad in enumerate(grads, 1):
        basis, total = np.kron(*bases), momentum * total + (1 - momentum) * grad.ravel()
        look_ahead = momentum * total / (1 - momentum**t) + (1 - momentum) * grad.ravel()
        variances = update_recent_mean(variances, (grad.ravel() @ basis) ** 2, t)
        sizes = np.sqrt(variances + 1e-8 * variances.mean())
        yield basis @ (look_ahead @ basis / (sizes + 1e-8))
        grams = [
            update_recent_mean(grams[0], grad @ grad.T, t, 20),
            update_recent_mean(grams[1], grad.T @ grad, t, 20),
        ]
        if t % refresh_period == 0:
            bases = [np.linalg.qr(gram @ old)[0] for gram, old in zip(grams, bases, strict=True)]
            variances = variances @ (basis.T @ np.kron(*bases)) ** 2


@pytest.mark.parametrize("options", [(0.9, 10), (0.5, 7)])
def test_equals_a_numpy_transcription(rng, dtype, options):
    grads = (rng.normal(size=(3, 3)) @ rng.normal(0.3, size=(100, 3, 4))).astype(dtype)
    result = compute_directions(grads, *options).reshape(100, -1)
    expected = list(generate_reference_directions(grads.astype(float), *options))
    np.testing.assert_allclose(result, expected, atol=2e-3 if dtype == np.float32 else 1e-9)


def test_stacked_layers_move_as_they_would_separately(rng):
    grads = rng.normal(size=(35, 2, 4, 4)).astype("f4")
    separately = np.stack([compute_directions(grads[:, layer]) for layer in range(2)], axis=1)
    np.testing.assert_allclose(compute_directions(grads), separately, atol=2e-3)


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((3, 3, 64, 128), [(3, 3), (3, 3), (64, 64), (128, 128)]),  # a convolution
        ((768, 12, 64), [(768, 768), (12, 12), (64, 64)]),  # attention's queries
        ((12, 768, 3072), [(12, 768, 768)]),  # scanned layers
        ((50257, 768), [(768, 768)]),  # an embedding
        ((4096, 4096), []),
        ((100,), []),
    ],
)
def test_which_axes_have_factors(shape, sides):
    factors = jax.eval_shape(lambda: kronecker.init(shape, "f4"))
    assert [factor.basis.shape for factor in factors if factor.basis.size > 1] == sides


def test_max_factor_size_limits_the_rotated_axes():
    state = mg.metagrad_soap(max_factor_size=8).init(jnp.ones((8, 9)))
    assert [factor.basis.shape for factor in state.base_state[0].kronecker_factors[0]] == [
        (8, 8),
        (1, 1),
    ]


@pytest.mark.parametrize(("width", "depth"), [(768, 12), (2048, 24), (4096, 32)])
@pytest.mark.parametrize("scanned", [False, True])
def test_state_is_under_six_floats_a_parameter(width, depth, scanned):
    block = 4 * [(width, width)] + [(width, 4 * width), (4 * width, width)] + 9 * [(width,)]
    shapes = [(depth, *shape) for shape in block] if scanned else depth * block
    shapes += [(50257, width), (1024, width)]
    params = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    state = jax.eval_shape(mg.metagrad_soap().init, params)
    assert sum(x.size for x in jax.tree.leaves(state)) < 6 * sum(x.size for x in params)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((12, 6), "f4"), ((12, 6), "bfloat16"), ((12, 2, 3), "f4")]
)
def test_solves_a_badly_conditioned_problem_that_adam_does_not(rng, shape, dtype):
    mixing = np.geomspace(1, 0.01, 12)[:, None] * np.linalg.qr(rng.normal(size=(12, 12)))[0]
    batches = (rng.normal(size=(400, 32, 12)) @ mixing).astype("f4")
    best = rng.normal(size=(12, 6)).astype("f4")

    def compute_error(tx):
        def take_step(carry, x):
            grad = x.T @ x @ (carry[0].reshape(12, 6) - best)
            update, state = tx.update(grad.reshape(shape).astype(dtype), carry[1], carry[0])
            return (optax.apply_updates(carry[0], update), state), None

        params = jnp.zeros(shape, dtype)
        (params, state), _ = jax.lax.scan(take_step, (params, tx.init(params)), batches)
        return jnp.abs(mg.eval_params(state, params).reshape(12, 6) - best).mean()

    adam = jax.vmap(lambda rate: compute_error(optax.adam(rate)))(jnp.logspace(-2, 0, 5))
    assert compute_error(mg.metagrad_soap()) < adam.min() / 2


def test_gradients_of_low_rank_give_steps_in_their_span(rng):
    left, right = rng.normal(size=8), rng.normal(size=6)
    steps = compute_directions(
        (rng.normal(1, size=(300, 1, 1)) * np.outer(left, right)).astype("f4")
    )
    along = np.outer(left, right) / np.linalg.norm(left) / np.linalg.norm(right)
    assert np.sum(steps[-1] * along) > 0.99 * np.linalg.norm(steps[-1]) > 0


@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e20])
def test_entries_with_no_gradient_do_not_move_at_any_scale(rng, size):
    mask = np.tri(5, 4, -1)
    grads = (size * mask * rng.normal(1, size=(25, 5, 4))).astype("f4")
    updates, state = scan_updates(mg.metagrad_soap(), jnp.zeros((5, 4)), grads)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    np.testing.assert_array_equal(updates.sum(0) < 0, size * mask > 0)
    assert not np.any(updates * (1 - mask))


def test_the_refresh_is_the_one_conditional():
    params, tx = [jnp.zeros((4, 3)), jnp.zeros((2, 5, 5))], mg.metagrad_soap()
    exported = jax.export.export(jax.jit(tx.update), platforms=["cuda"])
    text = exported(params, tx.init(params), params).mlir_module()
    assert text.count("stablehlo.case") + text.count("stablehlo.if") == 1
    assert "stablehlo.while" not in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_gives_the_same_steps_after_a_refresh(rng, kind, default_cpu):
    grads = [rng.normal(0.5, size=(25, *shape)).astype("f4") for shape in [(8, 4), (4, 6, 6)]]
    params, tx = [np.zeros_like(stack[0]) for stack in grads], mg.metagrad_soap()
    expected, _ = scan_updates(tx, params, grads)
    mesh = make_cpu_mesh(jax.sharding.AxisType[kind], x=4, y=2)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, jax.P("x", "y"))
        result, _ = scan_updates(tx, params, jax.device_put(grads, jax.P(None, "x", "y")))
    for a, b in zip(result, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=0.02 * np.abs(b).max())


def test_a_refresh_period_of_none_selects_the_default():
    grads = jnp.arange(48.0).reshape(12, 2, 2)
    updates, expected = (
        scan_updates(tx, jnp.ones((2, 2)), grads)[0]
        for tx in (mg.metagrad_soap(refresh_period=None), mg.metagrad_soap())
    )
    np.testing.assert_array_equal(updates, expected)
