"""The optimizers for networks on the benchmark's problems, against Adam at its best rate."""

import numpy as np
import pytest

from benchmarks.networks import scoring
from benchmarks.networks.methods import METAGRAD_ADAMW, METAGRAD_MUON, METAGRAD_SOAP

pytestmark = pytest.mark.slow
SEEDS = range(6, 12)


@pytest.fixture(autouse=True)
def use_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(scoring, "CACHE_DIRECTORY", tmp_path)


def compute_worst_ratios(name, methods):
    """Returns each method's worst cost over Adam's, all with the problem's schedule."""
    scorer = scoring.Scorer(name, SEEDS)
    reference = np.max(scorer.get_recorded_adam_costs(True)[0])
    return np.array([np.max(scorer.get_best_costs(x, True)[0]) / reference for x in methods])


@pytest.mark.parametrize(
    ("name", "methods", "limit"),
    [
        ("private_sgd", [METAGRAD_ADAMW, METAGRAD_SOAP, METAGRAD_MUON], 1.25),
        ("noisy_labels", [METAGRAD_ADAMW], 1.25),
        ("idle_rows", [METAGRAD_ADAMW, METAGRAD_MUON], 1.25),
        ("factorisation", [METAGRAD_MUON], 1.25),
        ("scaled_body", [METAGRAD_ADAMW], 1.25),
        ("frozen_body", [METAGRAD_ADAMW, METAGRAD_MUON], 1.25),
        ("late_norm_cap", [METAGRAD_ADAMW, METAGRAD_SOAP], 1.25),
        ("tight_box", [METAGRAD_ADAMW, METAGRAD_SOAP, METAGRAD_MUON], 1.25),
        ("physics", [METAGRAD_ADAMW], 3),
        ("inference", [METAGRAD_ADAMW], 1.01),
    ],
)
def test_the_worst_loss_is_near_adams(name, methods, limit):
    np.testing.assert_array_less(compute_worst_ratios(name, methods), limit)


@pytest.mark.parametrize("method", [METAGRAD_ADAMW, METAGRAD_MUON])
def test_a_changed_target_is_learned_with_no_schedule(method):
    """Minibatches of noise-free data oscillate, which must not lower the rate for good."""
    scorer = scoring.Scorer("changed_target", SEEDS)
    assert max(scorer.get_best_costs(method, False)[0]) < 0.01  # The added term's is 0.125.


@pytest.mark.parametrize("name", ["private_sgd", "physics"])
@pytest.mark.exhaustive
def test_muon_with_no_schedule_is_near_adam(name):
    """Heavy noise needs the annealing, and exact gradients need the rule against oscillation."""
    scorer, is_noisy = scoring.Scorer(name, SEEDS), name == "private_sgd"
    reference = np.max(scorer.get_recorded_adam_costs(is_noisy)[0])
    assert (
        np.max(scorer.get_best_costs(METAGRAD_MUON, False)[0])
        < (1.25 if is_noisy else 3) * reference
    )


def test_flow_matching_keeps_its_rate_on_the_flat_part_of_a_schedule():
    assert compute_worst_ratios("flow_matching", [METAGRAD_ADAMW]) > 0.9


@pytest.mark.parametrize("method", [METAGRAD_ADAMW, METAGRAD_MUON])
def test_a_gan_covers_its_modes(method):
    """Training is chaotic, and Adam too collapses on about one seed in sixteen."""
    mode_counts = -np.array(scoring.Scorer("gan", SEEDS).get_best_costs(method, True)[0])
    assert np.sum(mode_counts < 6) <= 1


@pytest.mark.parametrize(("name", "limit"), [("ppo", 0.9), ("dqn", 0.75)])
@pytest.mark.exhaustive
def test_the_median_return_is_near_adams(name, limit):
    """Training is chaotic, so the worst seed depends on the processor's rounding."""
    scorer = scoring.Scorer(name, SEEDS)
    costs = scorer.get_best_costs(METAGRAD_ADAMW, True)[0]
    assert np.median(costs) / np.median(scorer.get_recorded_adam_costs(True)[0]) > limit
    assert max(costs) < -100  # A random policy returns about 20.


@pytest.mark.parametrize(("name", "limit"), [("weight_decay", 1.25), ("batch_of_one", 1.15)])
@pytest.mark.exhaustive
def test_adamw_is_near_a_tuned_adamw_on_mnist(name, limit, data):
    assert compute_worst_ratios(name, [METAGRAD_ADAMW]) < limit
