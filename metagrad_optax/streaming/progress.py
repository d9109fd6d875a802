"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

# With `progress="auto"`, the bar appears once a run has lasted this long.
PROGRESS_DELAY_SECONDS = 5.0


@contextlib.contextmanager
def show_progress(progress: bool | str, total_rows: int | None) -> Iterator[Callable[[int], Any]]:
    """Yield a function that advances the bar by a number of rows."""
    if not progress:
        yield lambda row_count: None
        return
    delay = PROGRESS_DELAY_SECONDS if progress == "auto" else 0
    with tqdm(total=total_rows, unit="row", delay=delay) as bar:
        yield bar.update
