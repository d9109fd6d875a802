"""A pre-norm GPT in plain JAX.

Parameters, the residual stream, normalisation and the softmax over the vocabulary are in float32.
Matrix products and attention are in `config.compute_dtype`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.gpt.config import Config

Params = dict[str, Any]

MLP_EXPANSION = 4
LAYER_NORM_EPSILON = 1e-5


def init_params(config: Config) -> Params:
    """Return the initial parameters as NumPy arrays, which are the same on every device."""
    rng, width = np.random.default_rng(config.seed), config.width

    def init_matrix(shape: tuple[int, int], fan_in: int) -> np.ndarray:
        is_fan_in = config.initialization == "fan_in"
        deviation = fan_in**-0.5 if is_fan_in else float(config.initialization)
        return deviation * rng.standard_normal(shape, np.float32)

    def init_dense(fan_in: int, fan_out: int) -> Params:
        kernel = init_matrix((fan_in, fan_out), fan_in)
        return {"kernel": kernel, "bias": np.zeros(fan_out, np.float32)}

    def init_norm() -> Params:
        return {"scale": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}

    def init_block() -> Params:
        return {
            "attention_norm": init_norm(),
            **{name: init_dense(width, width) for name in ("query", "key", "value", "output")},
            "mlp_norm": init_norm(),
            "mlp_input": init_dense(width, MLP_EXPANSION * width),
            "mlp_output": init_dense(MLP_EXPANSION * width, width),
        }

    params = {
        "token_embedding": init_matrix((config.vocabulary_size, width), width),
        "position_embedding": init_matrix((config.context_length, width), width),
        "blocks": [init_block() for _ in range(config.depth)],
        "final_norm": init_norm(),
    }
    if not config.tie_embeddings:
        params["head"] = init_matrix((width, config.vocabulary_size), width)
    return params


def _apply_norm(params: Params, x: jax.Array, dtype: str) -> jax.Array:
    standardized = jax.nn.standardize(x, epsilon=LAYER_NORM_EPSILON)
    return (standardized * params["scale"] + params["bias"]).astype(dtype)


def _apply_dense(params: Params, x: jax.Array) -> jax.Array:
    return x @ params["kernel"].astype(x.dtype) + params["bias"].astype(x.dtype)


def _apply_block(config: Config, params: Params, x: jax.Array) -> jax.Array:
    hidden = _apply_norm(params["attention_norm"], x, config.compute_dtype)
    query, key, value = (
        _apply_dense(params[name], hidden).reshape(*x.shape[:2], -1, config.head_size)
        for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(
        query, key, value, is_causal=True, implementation=config.attention
    )
    x += _apply_dense(params["output"], attended.reshape(x.shape))
    hidden = _apply_norm(params["mlp_norm"], x, config.compute_dtype)
    hidden = jax.nn.gelu(_apply_dense(params["mlp_input"], hidden))
    return x + _apply_dense(params["mlp_output"], hidden)


def compute_logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """Return the next-token logits for `tokens`, of shape (batch size, context length)."""
    x = params["token_embedding"][tokens] + params["position_embedding"]
    for block in params["blocks"]:
        x = _apply_block(config, block, x)
    x = _apply_norm(params["final_norm"], x, config.compute_dtype)
    head = params["token_embedding"].T if config.tie_embeddings else params["head"]
    return (x @ head.astype(x.dtype)).astype(jnp.float32)


def compute_loss(config: Config, params: Params, batch: jax.Array) -> jax.Array:
    """Return the mean cross-entropy in nats, on sequences one token longer than the context."""
    batch = batch.astype(jnp.int32)
    logits = compute_logits(config, params, batch[:, :-1])
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
