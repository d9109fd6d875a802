"""Vowpal Wabbit and river at their defaults. Each adds an intercept of its own."""

from typing import Any

import numpy as np

from benchmarks import vowpal_wabbit
from benchmarks.peers.scoring import compute_losses
from benchmarks.sparse import MIN_PROBABILITY

VOWPAL_WABBIT_FLAGS = {"vw": [], "vw_coin": ["--coin"], "vw_oja_newton": ["--OjaNewton"]}
MIN_HASH_BITS = 18  # Vowpal Wabbit's default.


def measure_vowpal_wabbit_losses(X: Any, y: np.ndarray, loss: str, column: str) -> np.ndarray:
    """Return each row's loss, with the algorithm that `VOWPAL_WABBIT_FLAGS[column]` selects."""
    hash_bits = max(X.shape[1].bit_length(), MIN_HASH_BITS)
    options, labels = list(VOWPAL_WABBIT_FLAGS[column]), y
    if loss == "softmax":
        class_count, labels = int(y.max()) + 1, y + 1
        options += [f"--oaa={class_count}", "--probabilities"]
        hash_bits += class_count.bit_length()
    loss_function = {"absolute": "quantile", "softmax": "logistic"}.get(loss, loss)
    options += [f"--loss_function={loss_function}", f"--bit_precision={hash_bits}"]
    command = ["-m", "vowpalwabbit", "--quiet", "--predictions=stdout", *options]
    rows = vowpal_wabbit.format_rows(X, labels, digit_count=9)
    outputs = vowpal_wabbit.run_python(command, rows).splitlines()
    if loss != "softmax":
        return compute_losses(loss, np.array(outputs, float), y)
    # Each line has an item "label:probability" for each class.
    items = [line.split()[int(index)] for line, index in zip(outputs, y, strict=True)]
    return -np.log(np.maximum([float(item.split(":")[1]) for item in items], MIN_PROBABILITY))


def measure_river_losses(X: np.ndarray, y: np.ndarray, loss: str) -> np.ndarray:
    """Return each row's loss under river's linear model, with the scaler updated beforehand."""
    from river import linear_model, optim, preprocessing

    model = {
        "hinge": linear_model.LogisticRegression(loss=optim.losses.Hinge()),
        "logistic": linear_model.LogisticRegression(),
        "absolute": linear_model.LinearRegression(loss=optim.losses.Absolute()),
        "squared": linear_model.LinearRegression(),
    }[loss]
    scaler, predictions = preprocessing.StandardScaler(), []
    labels = y > 0 if loss in ("hinge", "logistic") else y
    for row, label in zip(X.tolist(), labels.tolist(), strict=True):
        x = dict(enumerate(row))
        scaler.learn_one(x)
        scaled, weights = scaler.transform_one(x), model.weights
        predictions.append(model.intercept + sum(w * scaled[key] for key, w in weights.items()))
        model.learn_one(scaled, label)
    return compute_losses(loss, np.array(predictions), y)
