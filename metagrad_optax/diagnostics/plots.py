"""Plots of a run. They need matplotlib, which the `plot` extra installs."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from metagrad_optax.streaming.result import Result

# A figure cannot resolve more points than this.
MAX_POINTS = 400


def _get_axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _sample_rounds(round_count: int) -> np.ndarray:
    return np.unique(np.geomspace(1, round_count, MAX_POINTS).round().astype(int))


def plot_regret(runs: Result | Mapping[str, Result], bound: Any = None, ax: Any = None) -> Any:
    """Plot regret against rounds on logarithmic axes. Regret below zero leaves a gap.

    Args:
        runs: A result that has a comparator, or several by name.
        bound: A bound for each round to plot as well, such as `regret_bound(result)`.
        ax: The matplotlib axes to plot on; new ones by default.

    Returns:
        The axes.
    """
    runs_by_name = {"regret": runs} if isinstance(runs, Result) else runs
    curves: list[tuple[str, Any, dict]] = [
        (name, run.regret, {}) for name, run in runs_by_name.items()
    ]
    if bound is not None:
        curves.append(("bound", bound, {"color": "gray", "linestyle": "--"}))
    ax = _get_axes(ax)
    for name, values, style in curves:
        rounds = _sample_rounds(len(values))
        ax.plot(rounds, np.asarray(values)[rounds - 1], label=name, **style)
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xscale="log", xlabel="round", ylabel="regret")
    ax.legend()
    return ax


def plot_master(run: Result, ax: Any = None) -> Any:
    """Plot the master's weight on each rate η over time. Several masters are averaged.

    Args:
        run: A result recorded with `record=True`.
        ax: The matplotlib axes to plot on; new ones by default.

    Returns:
        The axes.
    """
    if run.history is None or run.history.master is None:
        raise ValueError("`run` must come from one MetaGrad optimizer with `record=True`.")
    rounds = _sample_rounds(len(run.losses))
    rates, weights = (
        np.hstack([np.asarray(x)[rounds - 1].reshape(len(rounds), -1) for x in jax.tree.leaves(f)])
        for f in run.history.master
    )
    weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
    is_visible = weights > 1e-4
    if not is_visible.any():
        raise ValueError("`run` has no active slave: run more rounds with non-zero gradients.")
    levels = np.log2(rates[is_visible]).round()
    level_edges = np.arange(levels.min() - 1.5, levels.max() + 2)
    round_edges = np.append(rounds, rounds[-1] + 1)
    visible_rounds = np.broadcast_to(rounds[:, None], is_visible.shape)[is_visible]
    image = np.histogram2d(
        levels, visible_rounds, [level_edges, round_edges], weights=weights[is_visible]
    )[0]

    ax = _get_axes(ax)
    mesh = ax.pcolormesh(round_edges, 2**level_edges, image, cmap="Blues", vmin=0, vmax=1)
    ax.set(xscale="log", yscale="log", xlabel="round", ylabel="learning rate η")
    ax.figure.colorbar(mesh, ax=ax, label="master's weight")
    return ax


def plot_memories(run: Result, ax: Any = None) -> Any:
    """Plot the master's weight on each memory length of `metagrad` over time.

    Args:
        run: A result of `metagrad` recorded with `record=True`.
        ax: The matplotlib axes to plot on; new ones by default.

    Returns:
        The axes.
    """
    if run.history is None or run.history.memories is None:
        raise ValueError("`run` must come from `metagrad` with `record=True`.")
    memories, weights = run.history.memories
    names = ["all rounds" if np.isinf(m) else f"last {m:.0f}" for m in np.asarray(memories)[-1]]
    return plot_weights(weights, names, ax)


def plot_weights(weights: Any, names: Any = None, ax: Any = None) -> Any:
    """Plot weights that sum to 1 over time, stacked.

    Args:
        weights: A row for each round, such as `history.params` of a recorded run of `squint`.
        names: A label for each column.
        ax: The matplotlib axes to plot on; new ones by default.

    Returns:
        The axes.
    """
    weights = np.asarray(weights)
    # Each point is the mean over an interval of rounds, so that fast changes do not alias.
    starts = np.unique(np.linspace(0, len(weights), MAX_POINTS, endpoint=False).astype(int))
    means = np.add.reduceat(weights, starts) / np.diff(starts, append=len(weights))[:, None]
    ax = _get_axes(ax)
    labels = map(str, range(weights.shape[1]) if names is None else names)
    ax.stackplot(starts + 1, means.T, labels=labels)
    ax.set(xlabel="round", ylabel="weight", ylim=(0, 1))
    ax.margins(x=0)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax
