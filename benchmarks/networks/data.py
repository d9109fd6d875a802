"""The data sets, as arrays."""

import functools
import gzip
import io

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.tasks import DATA_DIRECTORY


def _read_file(name: str) -> bytes:
    path = DATA_DIRECTORY / name
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing. docs/data.md lists the files and METAGRAD_DATA_DIR."
        )
    return gzip.decompress(path.read_bytes())


@functools.cache
def load_mnist() -> tuple[np.ndarray, np.ndarray]:
    """The 10,000 images of MNIST's test split, shuffled and scaled to [0, 1], and their labels."""
    images = np.frombuffer(_read_file("nets/t10k-images-idx3-ubyte.gz"), np.uint8, offset=16)
    labels = np.frombuffer(_read_file("nets/t10k-labels-idx1-ubyte.gz"), np.uint8, offset=8)
    order = np.random.default_rng(0).permutation(len(labels))
    return images.reshape(-1, 28, 28)[order] / np.float32(255), labels[order].astype(np.int32)


def load_small_mnist() -> tuple[np.ndarray, np.ndarray]:
    """The same at 14 × 14 pixels."""
    images, labels = load_mnist()
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4)), labels


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """Return scikit-learn's 8 × 8 digits, scaled to [0, 1], and their labels."""
    images, labels = datasets.load_digits(return_X_y=True)
    return (images / 16).astype("f4"), labels.astype(np.int32)


def load_plays() -> bytes:
    return _read_file("nets/shakespeare.txt.gz")


def load_passages(length: int) -> np.ndarray:
    """Shakespeare's plays, in order, cut into rows of `length` characters numbered 0 to 64."""
    text = np.frombuffer(load_plays(), np.uint8)
    codes = np.unique(text, return_inverse=True)[1].astype(np.int32)
    return codes[: len(codes) // length * length].reshape(-1, length)


def _standardize(columns: np.ndarray) -> np.ndarray:
    spread = columns.std(0)
    return ((columns - columns.mean(0)) / np.where(spread > 0, spread, 1)).astype(np.float32)


def load_table(name: str) -> tuple[np.ndarray, np.ndarray]:
    """One of LIBSVM's tables, shuffled, with features and target standardised."""
    features, target = datasets.load_svmlight_file(io.BytesIO(_read_file(f"linear/{name}.svm.gz")))
    rows = np.random.default_rng(0).permutation(np.column_stack([features.toarray(), target]))
    rows = _standardize(rows)
    return rows[:, :-1], rows[:, -1]


def load_rentals() -> np.ndarray:
    """The bicycles rented in each hour of two years, standardised."""
    hours = pd.read_csv(io.BytesIO(_read_file("drift/bike_sharing.csv.gz")))
    return _standardize(hours["target"].to_numpy(float))
