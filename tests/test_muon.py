"""What is particular to `metagrad_muon`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import metagrad_optax as mg
from metagrad_optax.algorithms.muon import layout
from metagrad_optax.algorithms.muon.factory import scale_by_muon
from metagrad_optax.algorithms.muon.orthogonalization import COEFFICIENTS, orthogonalize_stacks
from tests.meshes import make_cpu_mesh
from tests.tuner_helpers import fit_teacher, make_network, scan_updates, update_recent_mean


def compute_directions(grads, dimension_numbers=None):
    """Returns Muon's steps at rate 1 for a stack of gradients."""
    base = scale_by_muon(0.9, dimension_numbers, None)
    return np.asarray(scan_updates(base, jnp.zeros_like(grads[0]), grads)[0])


def generate_reference_directions(grads):
    """Yields the same for a wide matrix, with the iteration applied to the singular values."""
    total, variances = 0, 0
    for t, grad in enumerate(grads, 1):
        total = 0.9 * total + 0.1 * grad
        momentum = 0.9 * total / (1 - 0.9**t) + 0.1 * grad
        left, values, right = np.linalg.svd(momentum, False)
        values /= 1.02 * np.linalg.norm(values)
        for a, b, c in COEFFICIENTS:
            values = a * values + b * values**3 + c * values**5
        orthogonal = left * values @ right
        variances = update_recent_mean(variances, np.mean(grad**2, axis=0), t, 100)
        adam_step = momentum / (np.sqrt(variances) + 1e-8)
        squares = np.mean(orthogonal**2, axis=0) + 1e-6 / grad.shape[1]
        yield np.where(
            grad, orthogonal * np.sqrt(np.mean(adam_step**2, axis=0) / squares), adam_step
        )


def make_gpt_params(width, depth, scanned=False):
    block = 4 * [(width, width)] + [(width, 4 * width), (4 * width, width)] + 9 * [(width,)]
    shapes = [(depth, *shape) for shape in block] if scanned else depth * block
    return [jax.ShapeDtypeStruct(shape, "f4") for shape in [*shapes, (50257, width), (1024, width)]]


def test_equals_a_numpy_transcription(rng, dtype):
    grads = rng.normal(0.3, size=(100, 3, 5)).astype(dtype)
    grads[10::3, :, 0] = 0
    expected = np.array(list(generate_reference_directions(grads.astype(float))))
    tolerance = 2e-3 if dtype == np.float32 else 1e-9
    np.testing.assert_allclose(compute_directions(grads), expected, atol=tolerance)
    np.testing.assert_allclose(compute_directions(grads.mT), expected.mT, atol=tolerance)


@pytest.mark.parametrize("iteration_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e14])
def test_singular_values_end_near_one(rng, iteration_dtype, scale):
    left, _, right = np.linalg.svd(rng.normal(size=(16, 24)), full_matrices=False)
    stack = jnp.asarray(scale * (left * np.geomspace(1, 0.01, 16) @ right)[None], "f4")
    (result,) = orthogonalize_stacks([stack], iteration_dtype)
    np.testing.assert_allclose(np.linalg.svd(result[0], compute_uv=False), 1, atol=0.2)


@pytest.mark.slow
def test_bfloat16_trains_as_well_as_float32():
    def compute_final_loss(iteration_dtype):
        tx = mg.metagrad_muon(iteration_dtype=iteration_dtype)
        networks = jax.tree.map(lambda *x: jnp.stack(x), *map(make_network, range(3, 9)))
        losses = jax.vmap(lambda params: fit_teacher(tx, params, make_network(2))[0])(networks)
        assert losses[:, -50:].mean() < 0.01 * losses[:, 0].mean()
        return losses[:, -50:].mean()

    assert compute_final_loss("bfloat16") < 1.1 * compute_final_loss("float32")


@pytest.mark.parametrize(
    ("shape", "stack_shape"),
    [
        ((50257, 768), (1, 768, 50257)),  # An embedding.
        ((3, 3, 64, 128), (1, 128, 576)),  # A convolution in Flax.
        ((128, 64, 3, 3), (1, 128, 576)),  # A convolution in Equinox.
        ((768, 12, 64), (1, 768, 768)),  # Attention's queries.
        ((12, 64, 768), (12, 64, 768)),  # Attention's output, a head at a time.
        ((4, 64, 256), (4, 64, 256)),  # Scanned layers.
        ((24, 768, 12, 64), (24, 768, 768)),  # Scanned attention.
        ((24, 8, 512, 2048), (192, 512, 2048)),  # Scanned experts.
        ((100, 1), None),
        ((100,), None),
    ],
)
def test_matrix_axes_are_inferred_from_the_shape(shape, stack_shape):
    (result,) = layout.get_layouts(jax.ShapeDtypeStruct(shape, "f4"), None)
    assert (result and result.stack_shape) == stack_shape


def test_stacked_layers_move_as_they_would_separately(rng):
    grads = rng.normal(size=(20, 2, 4, 6)).astype("f4")
    separate = np.stack([compute_directions(grads[:, layer]) for layer in range(2)], axis=1)
    np.testing.assert_allclose(compute_directions(grads), separate, atol=2e-3)
    moved = compute_directions(grads.transpose(0, 3, 1, 2), MuonDimensionNumbers(2, 0))
    np.testing.assert_allclose(moved.transpose(0, 2, 3, 1), separate, atol=2e-3)


def test_dimension_numbers_may_be_a_prefix_or_a_function():
    params = {"body": {"kernel": jnp.ones((2, 3, 4)), "bias": jnp.ones(4)}, "head": jnp.eye(4)}
    prefix = {"body": MuonDimensionNumbers((0, 1), 2), "head": None}
    for numbers in (prefix, lambda _: prefix):
        layouts = layout.get_layouts(params, numbers)
        assert [x and x.stack_shape for x in layouts] == [None, (1, 4, 6), None]
    with pytest.raises(ValueError, match="distinct axes"):
        mg.metagrad_muon(weight_dimension_numbers=MuonDimensionNumbers(0, 2)).init(jnp.eye(2))


@pytest.mark.parametrize(("width", "depth"), [(768, 12), (4096, 34)], ids=["124M", "7B"])
@pytest.mark.parametrize("scanned", [False, True])
def test_state_is_under_3_1_floats_a_parameter(width, depth, scanned):
    params = make_gpt_params(width, depth, scanned)
    state = jax.eval_shape(mg.metagrad_muon().init, params)
    assert sum(x.size for x in jax.tree.leaves(state)) < 3.1 * sum(x.size for x in params)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_exported_step_has_a_fixed_number_of_bfloat16_products(platform):
    def list_products(depth):
        tx, params = mg.metagrad_muon(), make_gpt_params(64, depth)
        export = jax.export.export(jax.jit(tx.update), platforms=[platform])
        text = export(params, jax.eval_shape(tx.init, params), params).mlir_module()
        assert not re.search(r"stablehlo\.(case|if|while)", text)
        return [line for line in text.splitlines() if "stablehlo.dot" in line]

    products = list_products(3)
    assert len(products) == len(list_products(1)) == 4 * 3 * len(COEFFICIENTS)
    assert all("xbf16" in line and "xf32" not in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_fsdp_divides_the_arithmetic_and_keeps_the_result(rng, axis_type, default_cpu):
    shapes = 8 * [(64, 64)] + 4 * [(256, 64)] + [(1024, 64)]
    params, grads = ([rng.normal(size=shape).astype("f4") for shape in shapes] for _ in range(2))
    tx = mg.metagrad_muon()

    def run_step(grads, params):
        state = tx.init(params)
        compiled = jax.jit(tx.update).lower(grads, state, params).compile()
        return compiled(grads, state, params)[0], compiled.cost_analysis()["flops"]

    expected, single_device_flops = run_step(grads, params)
    mesh = make_cpu_mesh(jax.sharding.AxisType[axis_type], fsdp=8)
    with jax.set_mesh(mesh):
        updates, flops = run_step(*jax.device_put((grads, params), jax.P("fsdp")))
    assert flops < single_device_flops / 4
    for update, reference in zip(updates, expected, strict=True):
        assert update.sharding.shard_shape(update.shape)[0] == len(update) // 8
        np.testing.assert_allclose(update, reference, atol=1e-3 * np.abs(reference).max())


@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e20])
def test_entries_with_no_gradient_do_not_move_at_any_scale(rng, size):
    mask = np.tri(5, 4, -1)
    grads = (size * mask * rng.normal(1, size=(25, 5, 4))).astype("f4")
    updates, state = scan_updates(mg.metagrad_muon(), jnp.zeros((5, 4)), grads)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    np.testing.assert_array_equal(updates.sum(0) != 0, size * mask > 0)


def test_weight_decay_follows_the_mask():
    params = [jnp.ones((2, 2))] * 2
    tx = mg.metagrad_muon(weight_decay=0.1, mask=[True, False])
    (decayed, exempt), _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert np.all(decayed < 0)
    assert not np.any(exempt)
