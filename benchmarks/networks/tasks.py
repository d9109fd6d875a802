"""The tasks: a network, its loss, its data and a budget of steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.networks import data, models
from benchmarks.networks.training import Batch, Task

VALIDATION_ROWS = 2000
PASSAGE_LENGTH = 17  # sixteen characters and the one after them


def compute_cross_entropy(logits: Any, labels: jax.Array) -> jax.Array:
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def compute_squared_error(predicted: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.mean((predicted - target) ** 2)


def make_supervised_task(
    model: nn.Module,
    compute_error: Callable[[Any, jax.Array], jax.Array],
    rows: tuple[np.ndarray, np.ndarray],
    steps: int,
    batch_size: int,
    validation_rows: int = VALIDATION_ROWS,
) -> Task:
    """Predict the second array from the first, with a random part kept for validation."""
    order = np.random.default_rng(0).permutation(len(rows[0]))
    return Task(
        init=lambda key: model.init(key, rows[0][:1]),
        loss=lambda params, batch, key: compute_error(model.apply(params, batch[0]), batch[1]),
        training=tuple(column[order[validation_rows:]] for column in rows),
        validation=tuple(column[order[:validation_rows]] for column in rows),
        steps=steps,
        batch_size=batch_size,
    )


def make_language_task(model: nn.Module, text: np.ndarray, steps: int) -> Task:
    return make_supervised_task(
        model, compute_cross_entropy, (text[:, :-1], text[:, 1:]), steps, batch_size=16
    )


def _pretrain(pretraining: Task, rate: float, task: Task) -> Task:
    """`task`, started for every seed from what Adam learns on `pretraining`."""
    adam = optax.adam(optax.cosine_decay_schedule(rate, pretraining.steps))
    trained, _ = pretraining.train(adam, *pretraining.initialize(jax.random.key(0)))
    return dataclasses.replace(task, init=lambda key: trained)


def make_autoencoder() -> Task:
    pixels = data.load_mnist()[0].reshape(-1, 28 * 28)

    def compute_error(decoded: jax.Array, original: jax.Array) -> jax.Array:
        return jnp.mean(jnp.sum((decoded - original) ** 2, axis=-1))

    return make_supervised_task(
        models.Autoencoder(), compute_error, (pixels, pixels), steps=1500, batch_size=64
    )


def make_convnet() -> Task:
    return make_supervised_task(
        models.ConvNet(), compute_cross_entropy, data.load_small_mnist(), 800, batch_size=32
    )


def make_character_mlp() -> Task:
    text = data.load_passages(9)
    rows = text[:, :-1], text[:, -1]
    return make_supervised_task(
        models.CharacterMLP(), compute_cross_entropy, rows, steps=2000, batch_size=128
    )


def make_transformer() -> Task:
    return make_language_task(models.Transformer(), data.load_passages(PASSAGE_LENGTH), steps=1200)


def make_fine_tune() -> Task:
    """A transformer trained on the first nine tenths of the plays goes on to the last tenth."""
    text = data.load_passages(PASSAGE_LENGTH)
    earlier, later = np.split(text, [len(text) * 9 // 10])
    pretraining = make_language_task(models.Transformer(), earlier, steps=3000)
    return _pretrain(pretraining, 1e-2, make_language_task(models.Transformer(), later, steps=400))


def make_transfer() -> Task:
    """A trained classifier adapts to images that have moved by a pixel along each axis."""
    model = models.MLP((128, 64, models.DIGITS))
    images, labels = data.load_small_mnist()
    pretraining = make_supervised_task(
        model, compute_cross_entropy, (images, labels), 1000, batch_size=64
    )
    moved = np.roll(images, (1, 1), axis=(1, 2)), labels
    return _pretrain(
        pretraining,
        3e-3,
        make_supervised_task(model, compute_cross_entropy, moved, 300, batch_size=32),
    )


def make_deep_mlp() -> Task:
    model = models.MLP((64,) * 5 + (models.DIGITS,))
    return make_supervised_task(
        model, compute_cross_entropy, data.load_small_mnist(), steps=600, batch_size=64
    )


def make_overfit() -> Task:
    """Twenty-four passes with no regularisation, so that a low rate acts as early stopping."""
    model = models.MLP((128, models.DIGITS))
    return make_supervised_task(
        model, compute_cross_entropy, data.load_small_mnist(), steps=3000, batch_size=64
    )


def make_recurrent() -> Task:
    return make_language_task(models.Recurrent(), data.load_passages(PASSAGE_LENGTH), steps=1000)


def make_gated_convolution() -> Task:
    return make_language_task(
        models.GatedConvolution(), data.load_passages(PASSAGE_LENGTH), steps=1000
    )


def make_row_lstm() -> Task:
    return make_supervised_task(
        models.RowLSTM(), compute_cross_entropy, data.load_small_mnist(), 800, batch_size=32
    )


def make_residual_mlp() -> Task:
    rows = data.load_table("cpusmall")
    return make_supervised_task(
        models.ResidualMLP(), compute_squared_error, rows, steps=1500, batch_size=32
    )


def make_mixer() -> Task:
    return make_supervised_task(
        models.Mixer(), compute_cross_entropy, data.load_mnist(), steps=600, batch_size=32
    )


def make_variational() -> Task:
    model = models.VariationalAutoencoder()
    pixels = data.load_small_mnist()[0].reshape(-1, 14 * 14)

    def compute_loss(params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        logits, divergence = model.apply(params, batch[0], key)
        return jnp.mean(optax.sigmoid_binary_cross_entropy(logits, batch[0]).sum(-1) + divergence)

    return Task(
        init=lambda key: model.init(key, pixels[:1], key),
        loss=compute_loss,
        training=(pixels[VALIDATION_ROWS:],),
        validation=(pixels[:VALIDATION_ROWS],),
        steps=1500,
        batch_size=32,
    )
