"""Markdown tables and the figure."""

import math
import os
import platform
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import metagrad_optax as mg
from benchmarks.gpt import model
from benchmarks.gpt.bare_step import StepCost
from benchmarks.gpt.config import Config
from benchmarks.gpt.corpus import Corpus
from benchmarks.gpt.methods import METHODS
from benchmarks.gpt.training import Run


def format_table(rows: list[dict[str, str]]) -> str:
    """Return a Markdown table whose headings are the keys of the rows."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_hyperparameters(hyperparameters: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.3g}" for name, value in hyperparameters.items()) or "untuned"


def describe_setup(config: Config) -> str:
    """Return the hardware, the versions and the model."""
    device = jax.devices()[0]
    is_cpu = device.platform == "cpu"
    hardware = f"{os.cpu_count()} {platform.machine()} CPU cores" if is_cpu else device.device_kind
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(model.init_params(config)))
    return (
        f"{hardware}; Python {platform.python_version()}, JAX {jax.__version__}, "
        f"Optax {optax.__version__}, metagrad-optax {mg.__version__}.\n"
        f"{parameter_count:,} parameters: width {config.width}, depth {config.depth}."
    )


def describe_training(config: Config, corpus: Corpus) -> str:
    """Return the training settings and the size of the corpus."""
    token_count = config.step_count * config.batch_size * config.context_length
    return (
        f"{config.step_count:,} steps on {config.batch_size} sequences of {config.context_length} "
        f"bytes, in {config.compute_dtype} with {config.attention} attention; "
        f"initialisation {config.initialization}, seed {config.seed}.\n"
        f"That is {token_count / len(corpus.training):.2g} epochs of a "
        f"{len(corpus.training) / 1e6:.0f} MB corpus (digest {corpus.digest}). "
        "Losses are in nats per byte, and seconds exclude compilation and validation."
    )


def find_time_to_loss(run: Run, target_loss: float) -> tuple[float, float] | None:
    """Return the steps and seconds at which `run` first reaches `target_loss`, if it does.

    Both are interpolated linearly between evaluations.
    """
    index = next((i for i, loss in enumerate(run.losses) if loss <= target_loss), None)
    if index is None or not math.isfinite(target_loss):
        return None
    indices = [index, max(index - 1, 0)]
    steps, seconds = (
        float(np.interp(target_loss, np.take(run.losses, indices), np.take(axis, indices)))
        for axis in (run.steps, run.seconds)
    )
    return steps, seconds


def _format_time_to_loss(run: Run, peer: Run) -> str:
    if (reached := find_time_to_loss(run, peer.final_loss)) is None:
        return "not reached"
    steps, seconds = reached
    return f"{steps:,.0f} steps, {seconds:.1f} s ({seconds / peer.seconds[-1]:.2f} of its run)"


def _format_costs(step_seconds: float, costs: Run | StepCost) -> dict[str, str]:
    return {
        "Step, ms": f"{1e3 * step_seconds:.2f}",
        "Compilation, s": f"{costs.compile_seconds:.1f}",
        "Peak memory, MiB": f"{costs.peak_bytes / 2**20:,.0f}",
    }


def format_comparison(runs: Mapping[str, Run]) -> str:
    """Return a table with each method's loss and costs, and its time to each swept peer's loss."""
    peers = {name: run for name, run in runs.items() if METHODS[name].swept}
    rows = [
        {
            "Method": f"`{name}`",
            "Hyperparameters": format_hyperparameters(run.hyperparameters),
            "Final loss": f"{run.final_loss:.4f}",
            "Seconds": f"{run.seconds[-1]:.1f}",
            **{f"To `{key}`'s loss": _format_time_to_loss(run, peers[key]) for key in peers},
            **_format_costs(float(np.median(np.diff(run.seconds) / np.diff(run.steps))), run),
        }
        for name, run in runs.items()
    ]
    return format_table(rows)


def format_scaling(results: Mapping[Config, Mapping[str, Run]]) -> str:
    """Return a table of final losses, each also relative to Muon's where Muon was run."""
    rows = []
    for config, runs in results.items():
        row = {
            "Width": str(config.width),
            "Initialisation": config.initialization,
            "Steps": f"{config.step_count:,}",
        }
        for name, run in runs.items():
            cell = f"{run.final_loss:.4f}"
            if name != "muon" and "muon" in runs:
                cell += f", {run.final_loss / runs['muon'].final_loss - 1:+.1%}"
            if run.hyperparameters:
                cell += f" ({format_hyperparameters(run.hyperparameters)})"
            row[f"`{name}`"] = cell
        rows.append(row)
    return format_table(rows)


def format_bare_steps(costs: Mapping[str, StepCost]) -> str:
    """Return a table of step costs, with each time also relative to each swept peer's."""
    peers = {name: cost.step_seconds for name, cost in costs.items() if METHODS[name].swept}
    rows = [
        {
            "Method": f"`{name}`",
            **_format_costs(cost.step_seconds, cost),
            "State floats per parameter": f"{cost.state_floats_per_parameter:.2f}",
            **{f"Step over `{key}`'s": f"{cost.step_seconds / peers[key]:.2f}" for key in peers},
        }
        for name, cost in costs.items()
    ]
    return format_table(rows)


def plot_losses(runs: Mapping[str, Run], path: Path) -> None:
    """Save a figure of validation loss against steps and against seconds."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    step_axes, time_axes = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        label = f"{name} ({format_hyperparameters(run.hyperparameters)})"
        style = {"color": f"C{list(METHODS).index(name)}", "linestyle": "-"}
        if name not in mg.__all__:
            style["linestyle"] = "--"
        # The loss at step 0 would compress the range in which the methods differ.
        step_axes.plot(run.steps[1:], run.losses[1:], label=label, **style)
        time_axes.plot(run.seconds[1:], run.losses[1:], **style)
    step_axes.set(xlabel="steps", ylabel="validation loss, nats per byte")
    time_axes.set(xlabel=f"seconds on {jax.devices()[0].device_kind}")
    step_axes.legend(frameon=False)
    for axes in step_axes, time_axes:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
