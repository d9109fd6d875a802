"""The sweep that gives a peer its best hyperparameter."""

from collections.abc import Callable, Sequence


def search_grid(grid: Sequence[float], start: float, get_loss: Callable[[float], float]) -> float:
    """Return the best value tried, widening from `start` until its neighbours have been tried.

    Ties go to the smaller value, so the search moves down while every run diverges.
    """
    best_index, losses = grid.index(start), dict[int, float]()
    while untried := [
        index
        for index in (best_index, best_index - 1, best_index + 1)
        if 0 <= index < len(grid) and index not in losses
    ]:
        losses[untried[0]] = get_loss(grid[untried[0]])
        best_index = min(sorted(losses), key=losses.__getitem__)
    return grid[best_index]
