"""The search for each method's best hyperparameters."""

import functools
import sys
from pathlib import Path

from benchmarks.gpt import cache
from benchmarks.gpt.config import Config
from benchmarks.gpt.corpus import Corpus
from benchmarks.gpt.methods import METHODS, get_initial_hyperparameters
from benchmarks.gpt.report import format_hyperparameters
from benchmarks.gpt.training import Run, Trainer
from benchmarks.grid_search import search_grid

GRIDS = {
    "rate": [2.0**exponent for exponent in range(-24, 5)],
    "weight_decay": [0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0],
}


def find_best_run(
    config: Config, corpus: Corpus, method_name: str, fixed: dict[str, float], cache_path: Path
) -> Run:
    """Sweep the method's hyperparameters that are not in `fixed`, one after another."""
    get_trainer = functools.cache(lambda: Trainer(config, corpus, method_name))

    def get_run(hyperparameters: dict[str, float]) -> Run:
        key = cache.build_key(config, corpus.digest, method_name, hyperparameters)
        run = cache.load_run(cache_path, key)
        if run is None:
            run = get_trainer().train(hyperparameters)
            cache.save_run(cache_path, key, run)
            label = f"{method_name} ({format_hyperparameters(hyperparameters)})"
            print(f"{label}: loss {run.final_loss:.4f} in {run.seconds[-1]:.1f} s", file=sys.stderr)
        return run

    def get_loss(name: str, value: float) -> float:
        return get_run(best | {name: value}).final_loss

    best = get_initial_hyperparameters(method_name, config.initial_rate) | fixed
    for name in METHODS[method_name].swept:
        if name not in fixed:
            best[name] = search_grid(GRIDS[name], best[name], functools.partial(get_loss, name))
    return get_run(best)
