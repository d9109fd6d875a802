"""The GPT benchmark's corpus, model, sweep, report and command line."""

import dataclasses
import json
import math

import jax
import numpy as np
import pytest

from benchmarks.gpt import corpus, methods, model, report, sweep
from benchmarks.gpt.__main__ import build_scaling_configs, main
from benchmarks.gpt.config import SIZES
from benchmarks.gpt.training import Run, Trainer

TINY_OPTIONS = ["--width", "32", "--depth", "1", "--steps", "100", "--batch-size", "4"]


def test_corpus_holds_each_distinct_file_in_exactly_one_split(tmp_path):
    sources = [f"x = {index}" for index in range(200)]
    for index, source in enumerate(2 * sources):
        (tmp_path / f"module_{index}.py").write_text(source + "\n", newline="\n")
    training, validation, _ = corpus.load_corpus([str(tmp_path)])
    assert 0 < len(validation) < len(training) / 10
    assert sorted((bytes(training) + bytes(validation)).decode().splitlines()) == sorted(sources)


def test_sequences_do_not_repeat_within_an_epoch():
    sequences = corpus.sample_sequences(np.arange(1000), (4, 25, 10), seed=0)
    assert len(np.unique(sequences)) == 1000


def test_logits_do_not_depend_on_later_tokens():
    config = dataclasses.replace(SIZES["cpu"], width=32, depth=1, context_length=8)
    tokens = np.array([[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 4, 9, 6, 7, 8]])
    compute_logits = jax.jit(model.compute_logits, static_argnums=0)
    first, second = np.asarray(compute_logits(config, model.init_params(config), tokens))
    assert (np.abs(first - second).max(axis=1) > 1e-4).tolist() == [False] * 4 + [True] * 4


def test_muon_orthogonalizes_the_six_hidden_matrices_of_each_block():
    config = SIZES["cpu"]
    dimension_numbers = methods.get_muon_dimension_numbers(model.init_params(config))
    specs = jax.tree.leaves(dimension_numbers, is_leaf=lambda node: isinstance(node, tuple))
    assert len(specs) == 6 * config.depth
    assert dimension_numbers["token_embedding"] is dimension_numbers["head"] is None


@pytest.mark.parametrize(
    ("losses", "expected_best", "expected_tried"),
    [
        ([9, 8, 7, 6, 5, 4, 5], 5, [2, 3, 4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 7], 0, [0, 1, 2, 3]),
        ([2, 1, *[math.inf] * 5], 1, [0, 1, 2, 3]),
    ],
)
def test_sweep_widens_until_the_best_value_has_its_neighbours(
    losses, expected_best, expected_tried
):
    tried = []
    best = sweep.search_grid(range(7), 3, lambda value: tried.append(value) or losses[value])
    assert (best, sorted(tried)) == (expected_best, expected_tried)


def test_time_to_a_loss_is_interpolated_at_the_first_crossing():
    run = Run({}, [0, 10, 20, 30], [0.0, 1.0, 3.0, 4.0], [5.0, 3.0, 1.0, 2.5], 0.0, 0)
    assert report.find_time_to_loss(run, 2.5) == (12.5, 1.5)
    assert report.find_time_to_loss(run, 0.5) is None


def test_scaling_covers_three_widths_both_initializations_and_a_long_run():
    configs = build_scaling_configs(SIZES["cpu"])
    assert {(c.width, c.initialization, c.step_count) for c in configs} == {
        *((width, name, 600) for width in (64, 128, 256) for name in ("fan_in", "0.02")),
        (64, "fan_in", 6000),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "30"], "step_count must be a positive multiple of 20, got 30"),
        (["--width", "32", "--scaling"], "width must be a positive multiple of 32, got 16"),
        (["--rates", "prodigy=1"], "got 'prodigy=1'"),
        (["--weight-decays", "muon"], "got 'muon'"),
    ],
)
def test_invalid_options_are_reported(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_comparison_trains_and_a_second_call_reuses_the_runs(tmp_path, monkeypatch, capsys):
    arguments = [*TINY_OPTIONS, "--output-directory", str(tmp_path), "--weight-decays", "muon=0"]
    arguments += ["--methods", "muon", "metagrad_adamw"]
    main(arguments)
    first_report, cache_path = capsys.readouterr().out, tmp_path / "runs.jsonl"
    *peer_runs, our_run = (
        Run(**json.loads(line)["run"]) for line in cache_path.read_text().splitlines()
    )
    peer_runs.sort(key=lambda run: run.hyperparameters["rate"])
    best_run = min(peer_runs, key=lambda run: run.final_loss)
    assert best_run in peer_runs[1:-1]
    for run in best_run, our_run:
        assert run.final_loss < 0.65 * run.losses[0]
        assert f"{run.final_loss:.4f}" in first_report
    assert (tmp_path / "cpu-comparison.png").read_bytes().startswith(b"\x89PNG")

    cache_path.write_text(cache_path.read_text() + '{"key": {"wid')  # An interrupted write.
    monkeypatch.delattr(Trainer, "train")
    main(arguments)
    assert capsys.readouterr().out == first_report


@pytest.mark.slow
def test_bare_step_reports_the_size_of_the_state(tmp_path, capsys):
    main([*TINY_OPTIONS, "--output-directory", str(tmp_path), "--bare-step", "--methods", "adamw"])
    assert capsys.readouterr().out.endswith("| 2.00 | 1.00 |\n")
