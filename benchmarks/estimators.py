"""Scores on unscaled data, with every method at its defaults.

The scikit-learn estimators are scored by five-fold cross-validation, and the river estimators by
progressive validation on river's streams.
"""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from river import datasets, evaluate, linear_model, metrics, multiclass, preprocessing
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import held_out
from metagrad_optax import river as adapter
from metagrad_optax.sklearn import MetaGradClassifier, MetaGradRegressor


class RiverEstimator(BaseEstimator):
    """One shuffled pass of river's scaler and linear model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.model_ = preprocessing.StandardScaler() | self.model.clone()
        for row in np.random.default_rng(0).permutation(len(y)):
            self.model_.learn_one(dict(enumerate(X[row].tolist())), y[row].item())
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.array([self.model_.predict_one(dict(enumerate(x))) for x in X.tolist()])


def cross_validate_models(
    named_datasets: Any,
    scoring: str,
    metagrad_model: Any,
    batch_model: Any,
    sgd_model: Any,
    river_model: Any,
) -> pd.DataFrame:
    models = {
        "MetaGrad": metagrad_model,
        "scaler + batch": make_pipeline(StandardScaler(), batch_model),
        "SGD": sgd_model,
        "scaler + SGD": make_pipeline(StandardScaler(), sgd_model),
        "river": RiverEstimator(river_model),
    }
    folds = KFold(5, shuffle=True, random_state=0)
    rows = {
        name: [
            cross_val_score(model, X, y, scoring=scoring, cv=folds).mean()
            for model in models.values()
        ]
        for name, X, y in named_datasets
    }
    return pd.DataFrame(rows, list(models)).T


def run_progressive_validation() -> pd.DataFrame:
    """Return metrics from predicting each row before learning it. river's model has a scaler."""
    classifier, regressor = adapter.MetaGradClassifier(), adapter.MetaGradRegressor()
    binary_setup = (
        classifier,
        linear_model.LogisticRegression(),
        metrics.Accuracy() + metrics.LogLoss(),
    )
    multiclass_setup = (
        classifier,
        linear_model.SoftmaxRegression(),
        metrics.Accuracy() + metrics.CrossEntropy(),
    )
    regression_setup = regressor, linear_model.LinearRegression(), metrics.MAE() + metrics.RMSE()
    streams = {
        datasets.Phishing: binary_setup,
        datasets.Bananas: binary_setup,
        datasets.ImageSegments: multiclass_setup,
        datasets.TrumpApproval: regression_setup,
        datasets.ChickWeights: regression_setup,
    }
    rows = {
        (stream.__name__, type(metric).__name__): [
            evaluate.progressive_val_score(stream(), model.clone(), metric.clone()).get()
            for model in (metagrad_model, preprocessing.StandardScaler() | peer_model)
        ]
        for stream, (metagrad_model, peer_model, metric_pair) in streams.items()
        for metric in metric_pair
    }
    return pd.DataFrame(rows, ["MetaGrad", "river"]).T


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    classifiers = (
        MetaGradClassifier(progress=False),
        LogisticRegression(max_iter=1000),
        SGDClassifier(random_state=0),
        multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
    )
    regressors = (
        MetaGradRegressor(progress=False),
        Ridge(),
        SGDRegressor(random_state=0),
        linear_model.LinearRegression(),
    )
    table = pd.concat(
        [
            cross_validate_models(
                held_out.load_classification_datasets(), "accuracy", *classifiers
            ),
            cross_validate_models(held_out.load_regression_datasets(), "r2", *regressors),
        ]
    )
    differences = table["MetaGrad"] - table["scaler + batch"]
    print(table.to_string(float_format="{:.3g}".format))
    mean, worst = differences.mean(), differences.min()
    print(f"\nMetaGrad minus scaler + batch: mean {mean:+.4f}, worst {worst:+.4f}")
    print(f"\n{run_progressive_validation().to_string(float_format='{:.3f}'.format)}")


if __name__ == "__main__":
    main()
