"""Vowpal Wabbit has no build for Python 3.15, so uv runs it in a Python 3.14 process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scipy import sparse

from benchmarks.sparse import convert_to_dicts


def format_rows(X: Any, labels: Any, digit_count: int) -> str:
    """Return the rows in Vowpal Wabbit's text format, with `digit_count` significant digits."""
    lines = []
    for x, label in zip(convert_to_dicts(sparse.csr_array(X)), labels, strict=True):
        entries = " ".join(f"{index}:{value:.{digit_count}g}" for index, value in x.items())
        lines.append(f"{label:.{digit_count}g} | {entries}\n")
    return "".join(lines)


def run_python(arguments: list[str], rows: str) -> str:
    """Run Python with `arguments` and a `--data` option for `rows`. Return its standard output."""
    command = [sys.executable, "-m", "uv", "run", "--quiet", "--no-project"]
    command += ["--with=vowpalwabbit>=9.11.9", "python", *arguments, "--data=rows"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rows").write_text(rows)
        environment = {"UV_PYTHON": "3.14", **os.environ}
        return subprocess.check_output(command, cwd=directory, env=environment, text=True)
