"""Training runs of one method on one configuration."""

import functools
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import metagrad_optax as mg
from benchmarks.gpt import model
from benchmarks.gpt.compilation import CompiledStep, apply_gradients, compile_step, init_carry
from benchmarks.gpt.config import EVALUATION_COUNT, Config
from benchmarks.gpt.corpus import Corpus, sample_sequences
from benchmarks.gpt.methods import METHODS, build_schedule

# As in the usual GPT recipe, gradients are clipped to this global norm, for every method.
MAX_GRADIENT_NORM = 1.0


class Run(NamedTuple):
    """The measurements of one training run.

    The three lists have an entry for step 0 and for each evaluation, and end early if the loss is
    not finite. `seconds` is cumulative training time, without compilation and validation.
    """

    hyperparameters: dict[str, float]
    steps: list[int]
    seconds: list[float]
    losses: list[float]
    compile_seconds: float
    peak_bytes: int

    @property
    def final_loss(self) -> float:
        """The last validation loss, or infinity if the run diverged."""
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


@functools.partial(jax.jit, static_argnums=0)
def _compute_validation_loss(config: Config, params: model.Params, batches: jax.Array) -> jax.Array:
    return jax.lax.map(functools.partial(model.compute_loss, config, params), batches).mean()


class Trainer:
    """Trains with one method. Hyperparameters are traced, so all its runs share one compilation."""

    def __init__(self, config: Config, corpus: Corpus, method_name: str) -> None:
        self.config, self.method = config, METHODS[method_name]
        batch_shape = config.batch_size, config.context_length + 1
        chunk_shape = config.step_count // EVALUATION_COUNT, *batch_shape
        chunks = sample_sequences(corpus.training, (EVALUATION_COUNT, *chunk_shape), config.seed)
        self.chunks = jax.device_put(list(chunks))
        # Every seed is validated on the same sequences.
        validation_shape = config.validation_batch_count, *batch_shape
        self.validation = jax.device_put(sample_sequences(corpus.validation, validation_shape, 0))
        self.initial_params = jax.device_put(model.init_params(config))
        self._init_carry = jax.jit(
            lambda params, values: init_carry(self._build_optimizer(values), params)
        )
        self._get_eval_params = jax.jit(lambda params, state: mg.eval_params(state, params))
        self._compiled: CompiledStep | None = None

    def _build_optimizer(self, hyperparameters: dict[str, Any]) -> optax.GradientTransformation:
        tx = self.method.build(build_schedule(self.config.step_count), **hyperparameters)
        return optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), tx)

    def train_chunk(self, carry: Any, batches: jax.Array, hyperparameters: dict[str, Any]) -> Any:
        """Return the parameters and the state after one step on each of `batches`."""
        tx = self._build_optimizer(hyperparameters)
        compute_gradients = jax.grad(functools.partial(model.compute_loss, self.config))

        def train_step(carry: Any, batch: jax.Array) -> tuple[Any, None]:
            return apply_gradients(tx, carry, compute_gradients(carry[0], batch)), None

        return jax.lax.scan(train_step, carry, batches)[0]

    def _get_compiled(self, values: dict[str, Any]) -> CompiledStep:
        if self._compiled is None:
            args = self._init_carry(self.initial_params, values), self.chunks[0], values
            self._compiled = compile_step(self.train_chunk, *args)
            # An executable's first call also loads its kernels, which is not training time.
            jax.block_until_ready(self._compiled.run(*args))
        return self._compiled

    def _evaluate(self, carry: Any) -> float:
        params = self._get_eval_params(*carry)
        return float(_compute_validation_loss(self.config, params, self.validation))

    def train(self, hyperparameters: dict[str, float]) -> Run:
        """Train from the initial parameters, and return the validation curve and the costs."""
        values = {name: np.float32(value) for name, value in hyperparameters.items()}
        compiled = self._get_compiled(values)
        carry = self._init_carry(self.initial_params, values)
        steps, seconds, losses = [0], [0.0], [self._evaluate(carry)]
        for chunk in self.chunks:
            start_time = time.perf_counter()
            carry = jax.block_until_ready(compiled.run(carry, chunk, values))
            seconds.append(seconds[-1] + time.perf_counter() - start_time)
            steps.append(steps[-1] + len(chunk))
            losses.append(self._evaluate(carry))
            if not math.isfinite(losses[-1]):
                break
        costs = compiled.compile_seconds, compiled.peak_bytes
        return Run(hyperparameters, steps, seconds, losses, *costs)
