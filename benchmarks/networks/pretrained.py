"""Fine-tuning a pretrained encoder to tell lines of Shakespeare from shuffled ones."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.networks import data
from benchmarks.networks.tasks import compute_cross_entropy
from benchmarks.networks.training import Batch, Task

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYER_COUNT, HEAD_COUNT, WIDTH = 6, 12, 384
TOKEN_COUNT = 10  # In a line, with the two that mark its ends.
LINE_COUNT, VALIDATION_LINE_COUNT = 1400, 400
LORA_RANK = 8

Weights = dict[str, Any]
Linear = Callable[[str, jax.Array], jax.Array]


def _select_weights(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def _apply_linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def _apply_layer_norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    standard = jax.nn.standardize(x, epsilon=1e-12)
    return standard * weights[f"{name}LayerNorm.weight"] + weights[f"{name}LayerNorm.bias"]


def _apply_layer(weights: Weights, x: jax.Array, linear: Linear | None = None) -> jax.Array:
    """Apply one layer of BERT."""
    linear = linear or functools.partial(_apply_linear, weights)
    parts = (linear(f"attention.self.{name}", x) for name in ("query", "key", "value"))
    heads = (part.reshape(*x.shape[:2], HEAD_COUNT, -1) for part in parts)
    x += linear("attention.output.dense", jax.nn.dot_product_attention(*heads).reshape(x.shape))
    x = _apply_layer_norm(weights, "attention.output.", x)
    x += linear("output.dense", jax.nn.gelu(linear("intermediate.dense", x), approximate=False))
    return _apply_layer_norm(weights, "output.", x)


def _apply_layers(layers: list[Weights], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = _apply_layer(layer, x)
    return x


@functools.cache
def _download_file(name: str) -> str:
    return hf_hub_download(MODEL, name)


@functools.cache
def _load_encoder(trained_count: int) -> tuple[list[Weights], np.ndarray, np.ndarray]:
    """Return the last `trained_count` layers, their inputs, and which lines were shuffled."""
    weights = load_file(_download_file("model.safetensors"))
    tokenizer = Tokenizer.from_file(_download_file("tokenizer.json"))
    tokenizer.padding = None
    lines = [
        x.ids for x in tokenizer.compile().encode_batch(data.load_plays().decode().splitlines())
    ]
    rng = np.random.default_rng(0)
    truncated = [line[: TOKEN_COUNT - 1] + line[-1:] for line in lines if len(line) >= TOKEN_COUNT]
    tokens = rng.permutation(truncated)[:LINE_COUNT]
    shuffled = rng.integers(2, size=LINE_COUNT, dtype=np.int32)
    tokens[shuffled == 1, 1:-1] = rng.permuted(tokens[shuffled == 1, 1:-1], axis=1)

    tables = _select_weights(weights, "embeddings.")
    positions = tables["position_embeddings.weight"][:TOKEN_COUNT]
    x = tables["word_embeddings.weight"][tokens] + positions
    x = _apply_layer_norm(tables, "", x + tables["token_type_embeddings.weight"][0])
    layers = [_select_weights(weights, f"encoder.layer.{index}.") for index in range(LAYER_COUNT)]
    inputs = jax.jit(_apply_layers)(layers[:-trained_count], x)
    return layers[-trained_count:], np.asarray(inputs), shuffled


def _make_classifier(
    trained_count: int, init: Callable[[jax.Array], Any], encode: Callable[..., jax.Array]
) -> Task:
    rows = _load_encoder(trained_count)[1:]

    def compute_loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        return compute_cross_entropy(
            encode(params["body"], batch[0]).mean(1) @ params["head"], batch[1]
        )

    return Task(
        init=lambda key: {"body": init(key), "head": 0.02 * jax.random.normal(key, (WIDTH, 2))},
        loss=compute_loss,
        training=tuple(column[VALIDATION_LINE_COUNT:] for column in rows),
        validation=tuple(column[:VALIDATION_LINE_COUNT] for column in rows),
        steps=120,
        batch_size=8,
    )


def make_minilm_fine_tune() -> Task:
    """Only the last layer trains."""
    layers = _load_encoder(1)[0]
    return _make_classifier(1, lambda key: layers, _apply_layers)


def make_minilm_all_layers() -> Task:
    """All six layers train, which needs a far lower rate."""
    layers = _load_encoder(LAYER_COUNT)[0]
    return _make_classifier(LAYER_COUNT, lambda key: layers, _apply_layers)


def make_minilm_lora() -> Task:
    """Low-rank factors on the last layer train."""
    (weights,) = _load_encoder(1)[0]
    shapes = {name.removesuffix(".weight"): x.shape for name, x in weights.items() if x.ndim == 2}

    def init_factors(key: jax.Array) -> Weights:
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        return {
            name: (
                jax.random.normal(keys[name], (fan_in, LORA_RANK)) / fan_in**0.5,
                jnp.zeros((LORA_RANK, fan_out)),
            )
            for name, (fan_out, fan_in) in shapes.items()
        }

    def encode(factors: Weights, x: jax.Array) -> jax.Array:
        def apply_adapted(name: str, x: jax.Array) -> jax.Array:
            return _apply_linear(weights, name, x) + x @ factors[name][0] @ factors[name][1]

        return _apply_layer(weights, x, apply_adapted)

    return _make_classifier(1, init_factors, encode)
