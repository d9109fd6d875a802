"""The cost of an optimizer step alone, without the model's gradient."""

import functools
import itertools
import statistics
import time
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.gpt import model
from benchmarks.gpt.compilation import apply_gradients, compile_step, init_carry
from benchmarks.gpt.config import Config
from benchmarks.gpt.methods import METHODS, build_schedule, get_initial_hyperparameters

# Steps are dispatched asynchronously in rounds, and the median round counts.
ROUND_COUNT, STEPS_PER_ROUND = 7, 12
GRADIENT_SCALE = 1e-3


class StepCost(NamedTuple):
    """The measurements of one optimizer's step."""

    step_seconds: float
    compile_seconds: float
    peak_bytes: int
    state_floats_per_parameter: float


def measure_bare_steps(config: Config, method_names: list[str]) -> dict[str, StepCost]:
    """Time each method's jitted `update` and `apply_updates`, with parameters and state donated."""
    params, rng = jax.device_put(model.init_params(config)), np.random.default_rng(config.seed)
    parameter_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    noise = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), params)
    # The gradients alternate in sign, so that no learned rate grows until it overflows.
    gradients = [
        jax.device_put(jax.tree.map(functools.partial(np.multiply, scale), noise))
        for scale in (GRADIENT_SCALE, -GRADIENT_SCALE)
    ]

    def measure_step(name: str) -> StepCost:
        hyperparameters = get_initial_hyperparameters(name, config.initial_rate)
        tx = METHODS[name].build(build_schedule(config.step_count), **hyperparameters)
        carry = jax.jit(functools.partial(init_carry, tx))(params)
        state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(carry[1]))
        step = compile_step(functools.partial(apply_gradients, tx), carry, gradients[0])
        durations = []
        for _ in range(ROUND_COUNT):
            start_time = time.perf_counter()
            for gradient in itertools.islice(itertools.cycle(gradients), STEPS_PER_ROUND):
                carry = step.run(carry, gradient)
            jax.block_until_ready(carry)
            durations.append((time.perf_counter() - start_time) / STEPS_PER_ROUND)
        costs = step.compile_seconds, step.peak_bytes, state_bytes / parameter_bytes
        return StepCost(statistics.median(durations), *costs)

    return {name: measure_step(name) for name in method_names}
