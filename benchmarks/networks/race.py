"""Loss against steps and seconds on a transformer: `python -m benchmarks.networks.race`."""

import argparse
import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import metagrad_optax as mg
from benchmarks.gpt.report import format_table
from benchmarks.networks import data, models, tasks
from benchmarks.networks.methods import ADAM, METAGRAD_ADAMW, METAGRAD_MUON, METHODS, MUON, OURS
from benchmarks.networks.scoring import RATES, Settings, find_best_settings, load_or_compute
from benchmarks.networks.training import Task

STEP_COUNT = 300
CONTEXT_LENGTH = 32
BATCH_TOKENS = 2048
VALIDATION_PASSAGES = 256
VALIDATION_PERIOD = 15
# The sweep of each method's rate starts here, if it has one.
INITIAL_RATES = {ADAM: RATES[9], MUON: RATES[10]}
UNSCHEDULED = ("Schedule-free", "metagrad_soap", "average=True", METAGRAD_MUON)

# A row for each validation: the steps taken, the processor seconds spent on them, and the loss.
Curve = list[tuple[int, float, float]]


@functools.cache
def make_task() -> Task:
    passages = data.load_passages(CONTEXT_LENGTH + 1)
    task = tasks.make_language_task(models.GPT(), passages, STEP_COUNT)
    validation = tuple(column[:VALIDATION_PASSAGES] for column in task.validation)
    batch_size = BATCH_TOKENS // CONTEXT_LENGTH
    return dataclasses.replace(task, batch_size=batch_size, validation=validation)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def take_step(method: str, settings: Settings, params: Any, state: Any, rows: Any) -> tuple:
    task = make_task()
    batch = tuple(jnp.asarray(column)[rows] for column in task.training)
    grads = jax.grad(task.loss)(params, batch, None)
    updates, state = settings.build_optimizer(method, task).update(grads, state, params)
    return optax.apply_updates(params, updates), state


@jax.jit
def compute_validation_loss(params: Any) -> jax.Array:
    return make_task().evaluate(params)


def measure_curve(method: str, settings: Settings, seed: int) -> Curve:
    """Trains once. Compilation and validation are not timed."""
    task = make_task()
    params, (rows, _) = jax.jit(task.initialize)(jax.random.key(seed))
    state = jax.jit(settings.build_optimizer(method, task).init)(params)
    compiled = take_step.lower(method, settings, params, state, rows[0]).compile()
    curve, seconds = [], 0.0
    for count, batch in enumerate(jax.device_get(rows), 1):
        start = time.process_time()
        params, state = jax.block_until_ready(compiled(settings, params, state, batch))
        seconds += time.process_time() - start
        if count % VALIDATION_PERIOD == 0:
            loss = compute_validation_loss(mg.eval_params(state, params))
            curve.append((count, seconds, float(loss)))
    return curve


def get_best_curve(method: str, seeds: list[int]) -> tuple[np.ndarray, Settings]:
    """Returns the mean curve over `seeds`, at the settings that are best on the first seed."""

    def get_curve(settings: Settings, seed: int) -> Curve:
        compute = functools.partial(measure_curve, method, settings, seed)
        return load_or_compute(f"race-{seed}", method, settings, compute)

    settings = find_best_settings(
        method,
        method not in UNSCHEDULED,
        INITIAL_RATES.get(method, INITIAL_RATES[ADAM]),
        lambda settings: get_curve(settings, seeds[0])[-1][2],
    )
    return np.mean([get_curve(settings, seed) for seed in seeds], axis=0), settings


def format_results(results: dict[str, tuple[np.ndarray, Settings]]) -> str:
    rows = []
    for method, (curve, settings) in results.items():
        swept = f" ({settings.rate:.2g}, {settings.weight_decay:g})" * METHODS[method].sweeps_rate
        row = {"Method (rate, decay)": method + swept, "Final loss": f"{curve[-1, 2]:.3f}"}
        row["Seconds"] = f"{curve[-1, 1]:.0f}"
        for peer in (name for name in (ADAM, MUON) if name in results):
            reached = curve[curve[:, 2] <= results[peer][0][-1, 2]]
            cell = "{:.0f}, {:.0f}".format(*reached[0]) if len(reached) else "never"
            row[f"Steps, seconds to {peer}'s"] = cell
        rows.append(row)
    return format_table(rows)


def plot_results(results: dict[str, tuple[np.ndarray, Settings]]) -> plt.Figure:
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for column, (panel, unit) in enumerate(zip(panels, ("steps", "seconds"), strict=True)):
        for method, (curve, _) in results.items():
            label = f"{method}, best of a sweep" if METHODS[method].sweeps_rate else method
            width = 2.2 if method in OURS else 1.1
            panel.plot(curve[:, column], curve[:, 2], linewidth=width, label=label)
        panel.set(xlabel=unit, xlim=(0, None), ylim=(1.65, 3.0))
    panels[0].set_ylabel("validation loss")
    panels[1].legend(frameon=False)
    figure.suptitle("A transformer of a million parameters on Shakespeare, one CPU core")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", help="the plot's path, such as docs/networks.png")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=[ADAM, MUON, METAGRAD_ADAMW, METAGRAD_MUON]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    results = {method: get_best_curve(method, args.seeds) for method in args.methods}
    print(format_results(results))
    if args.picture:
        plot_results(results).savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
