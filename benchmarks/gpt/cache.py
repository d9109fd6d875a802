"""Finished runs in a JSON Lines file, so that a repeated benchmark reuses them."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import optax

import metagrad_optax as mg
from benchmarks.gpt.config import Config
from benchmarks.gpt.training import Run


@functools.cache
def _hash_package_sources() -> str:
    paths = sorted(Path(mg.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def build_key(
    config: Config, corpus_digest: str, method_name: str, hyperparameters: dict[str, float]
) -> dict[str, Any]:
    """Return what identifies a run. Editing `metagrad_optax` invalidates only its own methods."""
    settings = dataclasses.asdict(config)
    del settings["initial_rate"]
    is_ours = method_name in mg.__all__
    return settings | {
        "method": method_name,
        "hyperparameters": hyperparameters,
        "corpus": corpus_digest,
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "optax": optax.__version__,
        "metagrad_optax": _hash_package_sources() if is_ours else None,
    }


def load_run(path: Path, key: dict[str, Any]) -> Run | None:
    """Return the run saved under `key`, or None if there is none."""
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except json.JSONDecodeError:  # An interrupted write.
            continue
        if record["key"] == key:
            return Run(**record["run"])
    return None


def save_run(path: Path, key: dict[str, Any], run: Run) -> None:
    """Append `run` to the file, on a line of its own even after an interrupted write."""
    is_truncated = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * is_truncated + json.dumps({"key": key, "run": run._asdict()}) + "\n")
