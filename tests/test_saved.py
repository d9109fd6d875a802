"""Optimizer states that a release saved must load completely, and resume with no jump in loss."""

import inspect
import json
import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import metagrad_optax as mg
from metagrad_optax.core import pickling
from metagrad_optax.serialization import classes, records
from metagrad_optax.serialization.fields import RENAMED_FIELDS
from tests.meshes import make_cpu_mesh
from tests.optimizers import (
    CASES,
    flatten,
    make_gradients,
    make_params,
    parametrize_cases,
    run_steps,
)
from tests.samples import SAMPLES, make_minibatches, run_minibatches

pytestmark = pytest.mark.usefixtures("quick_compilation")
SAVED = Path(__file__).parent / "saved"
FORMAT_1_RUNS = SAVED / "format_1" / "runs"
# The latest format after which each sample's algorithm changed. The others never have.
LAST_CHANGED_FORMAT = {
    **dict.fromkeys(["free", "free_ball", "free_sketch", "free_diagonal", "free_steady"], 2),
    **dict.fromkeys(["informed", "wide"], 2),
    **dict.fromkeys(["tuner", "adamw", "averaged", "soap", "chain"], 2),
}


def load_sample(path):
    if path.suffix == ".orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path)
    loads = pickle.loads if path.suffix == ".pickle" else flax.serialization.msgpack_restore
    return loads(path.read_bytes())


def make_template(path):
    sample = SAMPLES[path.stem]
    return sample.make().init(sample.make_params())


def upgrade_sample(path):
    saved = load_sample(path)
    return saved["params"], mg.upgrade_state(saved["state"], make_template(path))


def is_algorithm_unchanged(path):
    version = int(path.parents[1].name.removeprefix("format_"))
    return version > LAST_CHANGED_FORMAT.get(path.stem, 0)


def parametrize_paths(pattern, predicate=lambda path: True):
    paths = sorted(filter(predicate, SAVED.glob(pattern)))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=[str(p.relative_to(SAVED)) for p in paths])


@parametrize_paths("*/runs/*.msgpack")
def test_a_run_resumes_with_the_losses_of_the_release_that_saved_it(path):
    losses = SAMPLES[path.stem].resume(*upgrade_sample(path))
    expected = np.array(json.loads((path.parent / "later_losses.json").read_text())[path.stem])
    if is_algorithm_unchanged(path):
        np.testing.assert_allclose(losses, expected, rtol=1e-3)
    else:
        np.testing.assert_array_less(losses, 1.05 * expected)


@pytest.mark.parametrize(
    ("name", "rank", "pass_value"),
    [("sketch", 2, False), ("sketch_with_losses", 2, True), ("full", None, False)],
)
def test_a_converged_format_1_run_resumes_with_no_jump_in_loss(name, rank, pass_value):
    """The samples were saved after 2,000 rounds, with the losses of the next 200."""
    saved = load_sample(SAVED / "converged_format_1.msgpack")[name]
    tx, stream = mg.metagrad(rank=rank), tuple(x[2000:] for x in make_minibatches(2200))
    state = mg.upgrade_state(saved["state"], tx.init(saved["params"]))
    (params, _), losses = run_minibatches(tx, saved["params"], state, stream, pass_value)
    assert not np.allclose(params, saved["params"], rtol=1e-6)
    for round_count in (20, 200):
        assert losses[:round_count].mean() < 1.05 * saved["later_losses"][:round_count].mean()


def test_unpadded_matrices_of_earlier_formats_are_padded():
    tx, params = mg.metagrad(), jnp.zeros(30)
    (_, state), _ = run_minibatches(tx, params, tx.init(params), make_minibatches(50), False)
    record = records.to_record(state)
    curvature = record["learner"]["leaf_state"]["curvature"]
    assert curvature["kalman_covariance"].shape == (32, 32)
    curvature["kalman_covariance"] = curvature["kalman_covariance"][:30, :30]
    stationary = curvature["stationary"]
    stationary["factors"] = np.stack([*stationary["factors"].values()])[:, :30, :30]
    chex.assert_trees_all_equal(mg.upgrade_state(record, tx.init(params)), state)


@pytest.mark.parametrize("name", ["soap", "averaged", "adamw"])
def test_a_migrated_tuner_resumes_at_a_fifth_of_its_saved_rate(name):
    """SOAP does not anneal its rate, so its migration must not compensate for annealing."""
    path = SAVED / "format_2" / "runs" / f"{name}.msgpack"
    tuning = load_sample(path)["state"]["tuning"]
    log_scales = tuning["scales"]["log_scale"]
    params, state = upgrade_sample(path)
    leaf_sizes = [leaf.size for leaf in jax.tree.leaves(params)]
    log_scale = log_scales[0] + np.average(log_scales[1:], weights=leaf_sizes)
    expected = 0.2 * tuning["first_rate"] * np.exp(log_scale)

    _, state = SAMPLES[name].make().update(optax.tree.ones_like(params), state, params)
    np.testing.assert_allclose(jax.tree.leaves(mg.learned_rates(state)), expected, rtol=0.01)


@parametrize_paths("*/runs/*.[po]*")
def test_pickle_and_orbax_load_the_same_state_as_flax(path):
    chex.assert_trees_all_equal(upgrade_sample(path), upgrade_sample(path.with_suffix(".msgpack")))


@parametrize_paths("*/runs/*.pickle", is_algorithm_unchanged)
def test_a_pickled_state_of_an_unchanged_algorithm_needs_no_upgrade(path):
    chex.assert_trees_all_equal(load_sample(path)["state"], upgrade_sample(path)[1])


def test_an_old_pickle_loads_before_the_package_is_imported():
    script = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    command = [sys.executable, "-c", script, SAVED / "format_2" / "runs" / "free.pickle"]
    subprocess.run(command, check=True, cwd=SAVED.parents[1])


@parametrize_paths("format_1/*.msgpack")
@pytest.mark.slow
def test_a_state_saved_in_the_first_steps_resumes(path):
    """Unchanged algorithms take the same steps as before, and the others decrease the loss."""
    case, grads = CASES[path.stem], make_gradients(make_params(), 8)[6:]
    params, saved_state, expected = load_sample(path).values()
    state = mg.upgrade_state(saved_state, case.make().init(make_params()))
    result, _ = run_steps(case.make(), params, grads, state)
    if path.stem in LAST_CHANGED_FORMAT:
        assert (flatten(result) - flatten(params)) @ sum(map(flatten, grads)) < 0
    else:
        np.testing.assert_allclose(flatten(result), flatten(expected), 1e-3, 1e-5)


@pytest.mark.parametrize("directory", ["format_1", "format_2"])
def test_the_state_of_another_optimizer_is_rejected(directory):
    names = "full_ball", "sketch", "coordinate", "ogd", "free", "free_sketch", "tuner", "adamw"
    templates = {name: CASES[name].make().init(make_params()) for name in names}
    templates["adam"] = optax.adam(1.0).init(make_params())
    templates["diagonal"] = mg.metagrad(rank=0).init(make_params())
    for name in names:
        saved = load_sample(SAVED / directory / "runs" / f"{name}.msgpack")["state"]
        smaller = CASES[name].make().init(make_params() | {"weights": jnp.full(8, 1 / 16)})
        for like in [smaller, *(like for other, like in templates.items() if other != name)]:
            with pytest.raises(ValueError, match="another optimizer"):
                mg.upgrade_state(saved, like)


def damage_record(record, replacement):
    """Yields each field's names, and `record` with that field replaced. None deletes it.

    The names are the saved and the current one, and those of a subtree that holds nothing else.
    """
    for name, child in record.items():
        renames = [fields[name] for fields in RENAMED_FIELDS.values() if name in fields]
        names = {name, *(path.split(".")[-1] for path in renames)}
        yield names, record | {name: replacement}
        if isinstance(child, dict):
            for nested_names, damaged in damage_record(child, replacement):
                yield nested_names | (names if len(child) == 1 else set()), record | {name: damaged}


@parametrize_paths("*/runs/*.msgpack", lambda path: path.stem not in ("wide", "chain"))
@pytest.mark.slow
def test_a_damaged_record_raises_an_error_that_names_the_field(path):
    record, like = records.to_record(load_sample(path)["state"]), make_template(path)
    expected = mg.upgrade_state(record, like)
    for replacement in (None, np.zeros((7, 7, 7)), "text"):
        for names, damaged in damage_record(record, replacement):
            try:
                state = mg.upgrade_state(damaged, like)
            except ValueError as error:
                assert names & set(re.findall(r"\w+", str(error))), (names, replacement)
            else:  # A migration may discard a field.
                assert not is_algorithm_unchanged(path), (names, replacement)
                chex.assert_trees_all_equal(state, expected)


@pytest.mark.parametrize("saved_as", ["key", "key_data"])
def test_a_prng_key_is_restored(saved_as):
    tx = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(0)), mg.metagrad())
    grads = make_gradients(make_params(), 4)
    params, state = run_steps(tx, make_params(), grads[:2])
    saved = pickle.loads(pickle.dumps(state))
    if saved_as == "key_data":
        saved = (saved[0]._replace(rng_key=jax.random.key_data(saved[0].rng_key)), saved[1])
        saved = flax.serialization.msgpack_restore(flax.serialization.to_bytes(saved))
    restored = mg.upgrade_state(saved, tx.init(make_params()))
    chex.assert_trees_all_equal(
        run_steps(tx, params, grads[2:], restored)[0], run_steps(tx, params, grads[2:], state)[0]
    )


@pytest.mark.parametrize("file_name", ["free.msgpack", "free.pickle", "coordinate.msgpack"])
def test_update_on_an_outdated_state_names_the_remedy(file_name):
    path = FORMAT_1_RUNS / file_name
    saved = load_sample(path)
    with pytest.raises(ValueError, match="upgrade_state"):
        SAMPLES[path.stem].make().update(make_params(), saved["state"], saved["params"])


@pytest.mark.parametrize("name", ["coordinate", "adamw"])
def test_the_sharding_of_the_template_is_kept(name):
    mesh = make_cpu_mesh(x=8)
    specs = {"bias": jax.P(), "weights": jax.P("x")}
    shardings = {key: jax.NamedSharding(mesh, spec) for key, spec in specs.items()}
    like = SAMPLES[name].make().init(jax.device_put(make_params(), shardings))
    state = mg.upgrade_state(load_sample(FORMAT_1_RUNS / f"{name}.msgpack")["state"], like)
    pairs = list(zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True))
    assert all(leaf.sharding == expected.sharding for leaf, expected in pairs)
    assert any(not leaf.is_fully_replicated for leaf, _ in pairs)


@parametrize_cases()
def test_a_pickled_state_names_no_private_module_or_class(case):
    state = case.make().init(make_params())
    data = pickle.dumps(state)
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {string for string in strings if "metagrad_optax" in string} == {"metagrad_optax"}
    assert type(state).__name__ not in strings
    chex.assert_trees_all_equal(pickle.loads(data), state)


def test_a_pickled_state_with_an_old_field_name_is_upgraded():
    tx, params = CASES["ogd"].make(), make_params()
    _, state = run_steps(tx, params, make_gradients(params, 2))
    data = pickle.dumps(state).replace(b"round_count", b"rounds_seen")
    outdated = pickle.loads(pickle.dumps(pickle.loads(data)))
    with pytest.raises(ValueError, match="upgrade_state"):
        tx.update(params, outdated, params)
    chex.assert_trees_all_equal(mg.upgrade_state(outdated, tx.init(params)), state)


def test_a_pickled_state_of_a_later_format_is_rejected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "FORMAT", pickling.FORMAT + 1)
        data = pickle.dumps(mg.squint().init(make_params()))
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(data)


def test_no_module_has_a_path_that_old_pickles_name():
    """Such a module would be shadowed by the published class, or would shadow it."""
    modules = {name: module for name, module in sys.modules.items() if "metagrad_optax." in name}
    published = [name for name, module in modules.items() if module.__spec__ is None]
    assert "metagrad_optax.transforms.flat" in published
    class_paths = " ".join([*classes._CURRENT_CLASSES, *classes._REMOVED_CLASSES]).split()
    for name in [*published, *(f"metagrad_optax.{x.rpartition('.')[0]}" for x in class_paths)]:
        path = Path(mg.__file__).parents[1].joinpath(*name.split("."))
        assert not path.with_suffix(".py").exists(), name
        assert not (path / "__init__.py").exists(), name


def test_every_public_optimizer_has_a_sample():
    def is_factory(value):
        return inspect.isfunction(value) and "GradientTransformation" in str(
            inspect.signature(value).return_annotation
        )

    factories = set(filter(is_factory, vars(mg).values()))
    sample_names = {path.stem for path in SAVED.glob("*/runs/*.msgpack")}
    assert len(factories) >= 8
    assert factories == {case.factory for name, case in CASES.items() if name in sample_names}
