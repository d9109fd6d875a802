"""Mean loss in one pass over real sparse streams, divided by that of AdaGrad at its best rate.

With `--peers` it also runs `SGDClassifier` and river, which takes several minutes.
`python -m benchmarks.speed sparse` reports the time per row on the same streams.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import load_svmlight_file

import metagrad_optax as mg
from benchmarks.tasks import DATA_DIRECTORY, compute_geometric_mean

# The peers' probabilities are clipped here, so that a confident error has a finite loss.
MIN_PROBABILITY = 1e-7


def load_dataset(name: str) -> tuple[sparse.csr_array, np.ndarray]:
    X, y = load_svmlight_file(str(DATA_DIRECTORY / "sparse" / f"{name}.svm.gz"), zero_based=True)
    return sparse.csr_array((X.data, X.indices.astype("i4"), X.indptr.astype("i4")), X.shape), y


def convert_to_dicts(X: sparse.csr_array) -> list[dict[int, float]]:
    columns, values = (np.split(array, X.indptr[1:-1]) for array in (X.indices, X.data))
    return [
        dict(zip(c.tolist(), v.tolist(), strict=True)) for c, v in zip(columns, values, strict=True)
    ]


def measure_runner_loss(X: Any, y: np.ndarray, loss: str) -> float:
    X = sparse.hstack([X, np.ones((len(y), 1))], "csr")
    return float(mg.run_linear(mg.metagrad(), X, y, loss).losses.mean())


def measure_estimator_loss(X: Any, y: np.ndarray, loss: str) -> float:
    from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor

    model = MetaGradRegressor() if loss == "squared" else MetaGradClassifier()
    return model.partial_fit(X, y).progressive_loss_


def measure_sgd_loss(X: Any, y: np.ndarray, loss: str) -> float:
    from sklearn.linear_model import SGDClassifier, SGDRegressor

    if loss == "softmax":
        return np.nan
    model: Any = SGDRegressor() if loss == "squared" else SGDClassifier("log_loss")
    options = {} if loss == "squared" else {"classes": np.unique(y)}
    scores = np.zeros(len(y))
    for row in range(len(y)):
        if row:
            scores[row] = (X[[row]] @ model.coef_.ravel() + model.intercept_)[0]
        model.partial_fit(X[[row]], y[[row]], **options)
    if loss == "squared":
        return np.mean((scores - y) ** 2)
    losses = np.logaddexp(0, np.where(y == y.max(), -scores, scores))
    return np.minimum(losses, -np.log(MIN_PROBABILITY)).mean()


def measure_river_loss(X: Any, y: np.ndarray, loss: str) -> float:
    from river import linear_model

    if loss == "softmax":
        return np.nan
    model = (
        linear_model.LinearRegression() if loss == "squared" else linear_model.LogisticRegression()
    )
    total_loss = 0.0
    for x, target in zip(
        convert_to_dicts(X), (y if loss == "squared" else y == y.max()).tolist(), strict=True
    ):
        if loss == "squared":
            total_loss += (model.predict_one(x) - target) ** 2
        else:
            total_loss -= np.log(max(model.predict_proba_one(x)[target], MIN_PROBABILITY))
        model.learn_one(x, target)
    return total_loss / len(y)


def measure_loss_ratios(**extra_methods: Callable[[Any, np.ndarray, str], float]) -> pd.DataFrame:
    reference = pd.read_csv(DATA_DIRECTORY / "sparse.csv", index_col=0)
    methods = {"metagrad": measure_runner_loss} | extra_methods
    rows = {}
    for name, loss in reference["loss"].items():
        X, y = load_dataset(name)
        rows[name] = {label: method(X, y, loss) for label, method in methods.items()}
    table = pd.DataFrame(rows).T.join(reference[["vw_coin", "vw"]])
    return table.div(reference["adagrad_tuned"], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true")
    peers = (
        {"SGD": measure_sgd_loss, "river": measure_river_loss} if parser.parse_args().peers else {}
    )
    table = measure_loss_ratios(estimator=measure_estimator_loss, **peers)
    table.loc["geometric mean"] = table.apply(
        lambda column: compute_geometric_mean(column.dropna())
    )
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
