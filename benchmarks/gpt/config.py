"""The model shapes and training lengths of the benchmark's sizes."""

import dataclasses
from typing import Literal

# Validation runs this many times, at equal intervals. The steps between two are one compiled loop.
EVALUATION_COUNT = 20
INITIALIZATIONS = ("fan_in", "0.02")


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that defines a training run, other than the optimizer and the corpus."""

    width: int
    depth: int
    head_size: int
    context_length: int
    batch_size: int
    step_count: int
    validation_batch_count: int
    # Where the learning-rate sweeps start. This affects only the number of runs in a sweep.
    initial_rate: float
    vocabulary_size: int = 256
    tie_embeddings: bool = False
    initialization: str = "fan_in"
    seed: int = 0
    # The `implementation` of `jax.nn.dot_product_attention`.
    attention: Literal["cudnn", "xla"] = "xla"
    compute_dtype: str = "float32"

    def __post_init__(self) -> None:
        for name, divisor in {"width": self.head_size, "step_count": EVALUATION_COUNT}.items():
            value = getattr(self, name)
            if value <= 0 or value % divisor:
                raise ValueError(f"{name} must be a positive multiple of {divisor}, got {value}.")
        for name, minimum in {"depth": 1, "batch_size": 1, "seed": 0}.items():
            if (value := getattr(self, name)) < minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {value}.")


SIZES = {
    "cpu": Config(
        width=128,
        depth=2,
        head_size=32,
        context_length=64,
        batch_size=16,
        step_count=600,
        validation_batch_count=16,
        initial_rate=2**-7,
    ),
    "20m": Config(
        width=512,
        depth=6,
        head_size=64,
        context_length=512,
        batch_size=64,
        step_count=600,
        validation_batch_count=8,
        initial_rate=2**-8,
    ),
    # GPT-2 small's 124,439,808 parameters. The tokens are still bytes, so only the first 256 rows
    # of the embedding occur as inputs or targets.
    "gpt2": Config(
        width=768,
        depth=12,
        head_size=64,
        context_length=1024,
        batch_size=32,
        step_count=1000,
        validation_batch_count=8,
        initial_rate=2**-9,
        vocabulary_size=50_257,
        tie_embeddings=True,
    ),
}
