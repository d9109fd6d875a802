"""The exceptions that a stream raises."""

from typing import Any


class StreamError(ValueError):
    """Invalid data in a stream. `result` holds the run before it, if any, and can be resumed."""

    result: Any = None


class DivergenceError(ArithmeticError):
    """Row `row` of a batch made the loss or the weights non-finite. Callers reword it for users."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


def make_nonfinite_input_error(row: int, column: int | None = None) -> StreamError:
    location = "it" if column is None else f"its column {column}"
    return StreamError(
        f"Row {row} of the stream is not finite: {location} holds a NaN, a missing value, an "
        "infinity or a number too large for its dtype. Drop or repair that row."
    )


def make_divergence_error(row: int) -> StreamError:
    return StreamError(
        f"Row {row} of the stream made the loss or the parameters NaN or infinite. Check for a "
        "very large value in that row, a loss function that overflows, or too large a learning "
        "rate. This error's `result` is the run before that row, and can be resumed."
    )
