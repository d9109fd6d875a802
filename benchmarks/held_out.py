"""Unscaled data sets that are bundled with scikit-learn and river."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from river import datasets as streams
from sklearn import datasets


def _convert_to_arrays(stream: streams.base.Dataset) -> tuple[np.ndarray, np.ndarray]:
    rows, targets = zip(*stream, strict=True)
    return pd.DataFrame(rows).select_dtypes("number").to_numpy(float), np.asarray(targets)


def load_classification_datasets() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for name in ("breast_cancer", "wine", "iris", "digits"):
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    yield "image_segments", *_convert_to_arrays(streams.ImageSegments())
    yield "phishing_sites", *_convert_to_arrays(streams.Phishing())


def load_regression_datasets() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    yield "diabetes_progress", *datasets.load_diabetes(return_X_y=True, scaled=False)
    yield "chick_weights", *_convert_to_arrays(streams.ChickWeights())
    yield "approval_polls", *_convert_to_arrays(streams.TrumpApproval())
    X = datasets.load_wine().data
    yield "wine_proline", X[:, :-1], X[:, -1]
    X = datasets.load_breast_cancer().data
    yield "tumour_area", X[:, :20], X[:, 23]
