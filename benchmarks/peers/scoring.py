"""The losses that score a peer's predictions, in NumPy."""

import numpy as np


def compute_losses(loss: str, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the elementwise loss. The hinge and logistic losses require labels of ±1."""
    match loss:
        case "hinge":
            return np.maximum(0, 1 - y * predictions)
        case "logistic":
            return np.logaddexp(0, -y * predictions)
        case "absolute":
            return np.abs(predictions - y)
        case "squared":
            return (predictions - y) ** 2
    raise ValueError(f"`loss` must be hinge, logistic, absolute or squared, got {loss!r}.")
