"""Every problem by name, with the rates from which its sweeps start."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.networks import (
    extra_tasks,
    generative,
    hazards,
    perturbed,
    pretrained,
    reinforcement,
    tasks,
)
from benchmarks.networks.training import Problem


class Entry(NamedTuple):
    """A problem's factory, and Adam's best rate on it with a schedule and without."""

    make_problem: Callable[[], Problem]
    scheduled_rate: float = 0.01
    constant_rate: float = 0.0033


def _index_by_name(*entries: Entry) -> dict[str, Entry]:
    return {entry.make_problem.__name__.removeprefix("make_"): entry for entry in entries}


SUPERVISED = _index_by_name(
    Entry(tasks.make_autoencoder, 0.03),
    Entry(tasks.make_convnet),
    Entry(tasks.make_character_mlp, 0.03),
    Entry(tasks.make_transformer),
    Entry(tasks.make_fine_tune, 0.01, 0.0011),
    Entry(tasks.make_transfer),
    Entry(tasks.make_deep_mlp, 0.0033),
    Entry(tasks.make_overfit, 0.0033, 0.0011),
    Entry(tasks.make_residual_mlp),
    Entry(tasks.make_mixer, 0.03),
    Entry(tasks.make_recurrent, 0.03, 0.01),
    Entry(tasks.make_variational, 0.03),
    Entry(tasks.make_gated_convolution, 0.03, 0.01),
    Entry(tasks.make_row_lstm, 0.03, 0.01),
    Entry(extra_tasks.make_vision_transformer),
    Entry(extra_tasks.make_inpainter),
    Entry(extra_tasks.make_tabular, 0.01, 0.01),
    Entry(extra_tasks.make_forecaster),
)
SAFETY = _index_by_name(
    Entry(reinforcement.make_ppo, 0.01, 0.01),
    Entry(reinforcement.make_dqn, 0.0011, 0.00037),
    Entry(hazards.make_physics, 0.03, 0.0011),
    Entry(hazards.make_inference, 0.09, 0.01),
    Entry(hazards.make_factorisation),
    Entry(hazards.make_clipped_weights),
    Entry(hazards.make_capped_norm, 0.00037, 0.00037),
    Entry(hazards.make_weight_decay, 0.03, 0.01),
    Entry(hazards.make_batch_of_one, 0.0033),
    Entry(hazards.make_restarts, 0.01, 0.01),
    Entry(pretrained.make_minilm_fine_tune, 0.0033, 0.0011),
    Entry(pretrained.make_minilm_lora, 0.0033, 0.0011),
)
STRESS = _index_by_name(
    Entry(perturbed.make_private_sgd, 0.03),
    Entry(perturbed.make_noisy_labels, 0.0033),
    Entry(perturbed.make_idle_rows, 0.09),
    Entry(perturbed.make_scaled_body, 0.09),
    Entry(perturbed.make_frozen_body, 0.09),
    Entry(perturbed.make_late_norm_cap, 0.00037),
    Entry(perturbed.make_tight_box, 0.0033),
    Entry(perturbed.make_changed_target, 0.03),
    Entry(generative.make_flow_matching),
    Entry(generative.make_gan, 0.0033),
    Entry(pretrained.make_minilm_all_layers, 0.00037),
)
PROBLEMS = SUPERVISED | SAFETY | STRESS
