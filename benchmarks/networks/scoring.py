"""Costs over seeds and hyperparameters, cached on disk between runs."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad_optax as mg
from benchmarks.grid_search import search_grid
from benchmarks.networks.catalog import PROBLEMS
from benchmarks.networks.methods import ADAM, METHODS, OURS
from benchmarks.networks.training import Problem

CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".benchmark-cache" / "networks"
RATES = [0.01 * 3.0**exponent for exponent in range(-10, 7)]
WEIGHT_DECAYS = [0.0, 0.1, 0.3, 1.0, 3.0]


class Settings(NamedTuple):
    """The hyperparameters of a run. They are traced, so that one compilation serves a sweep."""

    scheduled: bool
    rate: float = 1.0
    weight_decay: float = 0.0

    def build_optimizer(self, method: str, problem: Problem) -> optax.GradientTransformation:
        decay = problem.decay(problem.steps)
        return METHODS[method].build(
            lambda count: self.rate * jnp.where(self.scheduled, decay(count), 1.0),
            problem.weight_decay + self.weight_decay,
        )


@functools.cache
def _hash_package() -> str:
    paths = sorted(Path(mg.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:8]


def load_or_compute(label: str, method: str, settings: Settings, compute: Callable[[], Any]) -> Any:
    """Returns the cached result of `compute`. A change to the package invalidates our methods'."""
    version = f"{jax.default_backend()}-{jax.__version__}"
    parts = [label, method, *(f"{x:.2g}" for x in settings), *[_hash_package()] * (method in OURS)]
    path = CACHE_DIRECTORY / version / f"{'-'.join(parts)}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def find_best_settings(
    method: str, scheduled: bool, initial_rate: float, get_costs: Callable[[Settings], Any]
) -> Settings:
    """Sweeps the rate and then the weight decay, if the method has them swept."""

    def sweep(settings: Settings, name: str, grid: list[float], start: float) -> Settings:
        def get_mean_cost(value: float) -> float:
            costs = get_costs(settings._replace(**{name: value}))
            return np.nan_to_num(np.mean(costs), nan=np.inf)

        return settings._replace(**{name: search_grid(grid, start, get_mean_cost)})

    settings = Settings(scheduled)
    if METHODS[method].sweeps_rate:
        settings = sweep(settings, "rate", RATES, initial_rate)
    if METHODS[method].sweeps_decay:
        settings = sweep(settings, "weight_decay", WEIGHT_DECAYS, 0.0)
    return settings


class Scorer:
    """Scores methods on one problem, with its step count divided by `step_divisor`."""

    def __init__(self, name: str, seeds: Sequence[int], step_divisor: int = 1) -> None:
        self.name, self.seeds, self.step_divisor = name, seeds, step_divisor
        self._initialize = jax.jit(lambda key: self.problem.initialize(key))
        self._evaluate = jax.jit(lambda params: self.problem.evaluate(params))
        self._train = jax.jit(self.train, static_argnums=0)

    @functools.cached_property
    def problem(self) -> Problem:
        problem = PROBLEMS[self.name].make_problem()
        if self.step_divisor == 1:
            return problem
        return dataclasses.replace(problem, steps=problem.steps // self.step_divisor)

    def train(self, method: str, settings: Settings, initial: tuple) -> Any:
        """Returns the parameters to evaluate after a whole run."""
        params, state = self.problem.train(settings.build_optimizer(method, self.problem), *initial)
        return mg.eval_params(state, params)

    def compute_cost(self, train: Callable[[tuple], Any], seed: int) -> float:
        self.problem  # noqa: B018  Built outside any trace, since building may train a model.
        return float(self._evaluate(train(self._initialize(jax.random.key(seed)))))

    def get_costs(self, method: str, settings: Settings) -> list[float]:
        """Returns the cost of each seed."""
        train = functools.partial(self._train, method, settings)
        return [
            load_or_compute(
                f"{self.name}-{self.step_divisor}-{seed}",
                method,
                settings,
                functools.partial(self.compute_cost, train, seed),
            )
            for seed in self.seeds
        ]

    def get_best_costs(self, method: str, scheduled: bool) -> tuple[list[float], Settings]:
        """Returns each seed's cost at the settings whose mean cost is least, and those settings."""
        get_costs = functools.partial(self.get_costs, method)
        settings = find_best_settings(method, scheduled, self._get_rate(scheduled), get_costs)
        return get_costs(settings), settings

    def get_recorded_adam_costs(self, scheduled: bool) -> tuple[list[float], Settings]:
        """Returns the same for Adam, at the best rate that the catalog records."""
        settings = Settings(scheduled, self._get_rate(scheduled))
        return self.get_costs(ADAM, settings), settings

    def _get_rate(self, scheduled: bool) -> float:
        entry = PROBLEMS[self.name]
        rate = entry.scheduled_rate if scheduled else entry.constant_rate
        return min(RATES, key=lambda other: abs(other - rate))
