"""Streams to time, through the runners and the adapters, and through their peers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import metagrad_optax as mg
from benchmarks import sparse as sparse_benchmark
from benchmarks.speed.steps import OPTIMIZERS
from benchmarks.speed.timing import Workload

ROW_COUNT, CALL_COUNT = 20_000, 200


@functools.cache
def load_rows(size: int | str, row_count: int = ROW_COUNT) -> tuple[Any, np.ndarray]:
    """Return the features and the ±1 labels that `size` describes.

    A number gives that many dense, correlated features. "2^k" gives the same 30 words per row in
    that many columns, and "2^k/c" as many with c classes. Another name gives that real stream.
    """
    rng = np.random.default_rng(0)
    if isinstance(size, int):
        X = (rng.normal(size=(row_count, size)) + rng.normal(size=(row_count, 1))).astype(
            np.float32
        )
        return X, np.sign(X @ rng.normal(size=size) / size**0.5 + rng.logistic(size=row_count))
    if not size.startswith("2^"):
        X, y = sparse_benchmark.load_dataset(size)
        return X[:row_count], np.where(y == y.max(), 1.0, -1.0)[:row_count]
    bits, _, classes = size[2:].partition("/")
    vocabulary_size = 2**18 if classes else 2**16
    words = (vocabulary_size ** rng.random((row_count, 30))).astype(int)  # Zipf's law.
    # Multiplying by an odd number spreads the words over the columns.
    coordinates = np.arange(words.size) // 30, words.ravel() * 2_654_435_761 % 2 ** int(bits)
    X = sparse.csr_array((np.ones(words.size), np.int32(coordinates)), (row_count, 2 ** int(bits)))
    scores = rng.normal(size=vocabulary_size)[words].sum(axis=1) / 3 + rng.logistic(size=row_count)
    return X, words[:, 0] % int(classes) if classes else np.sign(scores)


def _compute_logistic_loss(weights: jax.Array, row: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jax.nn.softplus(-row[1] * jnp.sum(weights * row[0]))


def prepare_run_online(name: str, size: int) -> Workload:
    tx, data, initial_params = OPTIMIZERS[name](), load_rows(size), np.full(size, 1 / size)
    return lambda: mg.run_online(tx, _compute_logistic_loss, initial_params, data).losses, ROW_COUNT


def prepare_run_linear(name: str, size: int | str) -> Workload:
    tx, (X, y) = OPTIMIZERS[name](), load_rows(size)
    return lambda: mg.run_linear(tx, X, y).losses, len(y)


def _build_estimator(name: str, **options: Any) -> Any:
    from sklearn.linear_model import SGDClassifier

    from metagrad_optax.sklearn import MetaGradClassifier

    if name == "SGDClassifier":
        return SGDClassifier("log_loss", tol=None, **options)
    return MetaGradClassifier(progress=False, **options)


def prepare_one_pass(name: str, size: int | str) -> Workload:
    model, (X, y) = _build_estimator(name, max_iter=1), load_rows(size)
    return lambda: model.fit(X, y).n_iter_, len(y)


def prepare_fit(name: str, size: int | str) -> Workload:
    """Prepare a `fit` with the default stopping rule. `name` is the peer, or the penalty."""
    from sklearn.linear_model import LogisticRegression

    X, y = load_rows(size)
    if name == "LogisticRegression":
        model = LogisticRegression(alpha=1e-3 * len(y), max_iter=1000)
    else:
        model = _build_estimator(name, alpha=float(name.removeprefix("alpha=")))
    return lambda: model.fit(X, y).n_iter_, len(y)


def _fit_initial_rows(name: str, size: int | str) -> tuple[Any, list[tuple]]:
    X, y = load_rows(size)
    model = _build_estimator(name).partial_fit(X[CALL_COUNT:], y[CALL_COUNT:], np.unique(y))
    return model, [(X[[i]], y[[i]]) for i in range(CALL_COUNT)]


def prepare_partial_fit(name: str, size: int | str) -> Workload:
    model, single_rows = _fit_initial_rows(name, size)
    return lambda: [model.partial_fit(*row).n_iter_ for row in single_rows], CALL_COUNT


def prepare_predict(name: str, size: int | str) -> Workload:
    model, single_rows = _fit_initial_rows(name, size)
    return lambda: [model.predict(X) for X, _ in single_rows], CALL_COUNT


def prepare_combiner(name: str, size: int) -> Workload:
    """Prepare one `fit` on all rows, or one `partial_fit` per row, according to `name`."""
    from metagrad_optax.sklearn import ForecastCombiner

    (X, y), model = load_rows(size), ForecastCombiner()
    if name == "fit":
        return lambda: model.fit(X, y).weights_, ROW_COUNT
    return lambda: [
        model.partial_fit(X[[i]], y[[i]]).weights_ for i in range(CALL_COUNT)
    ], CALL_COUNT


def prepare_river(name: str, size: int | str) -> Workload:
    """Prepare to predict and learn each row. On sparse rows, river's model has no scaler."""
    from river import linear_model, preprocessing

    from metagrad_optax.river import MetaGradClassifier

    X, y = (array[: ROW_COUNT // 4] for array in load_rows(size))
    examples = list(
        zip(sparse_benchmark.convert_to_dicts(sparse.csr_array(X)), (y > 0).tolist(), strict=True)
    )
    peer_model = linear_model.LogisticRegression()
    peer_model = peer_model if sparse.issparse(X) else preprocessing.StandardScaler() | peer_model

    def run_workload() -> None:
        model = MetaGradClassifier() if name == "MetaGradClassifier" else peer_model.clone()
        for x, label in examples:
            model.predict_proba_one(x)
            model.learn_one(x, label)

    return run_workload, len(examples)
