"""A byte-level corpus of the Python sources in the standard library and site-packages."""

import hashlib
import os
import site
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Three times what the largest size trains on, and readable in seconds.
MAX_CORPUS_BYTES = 100 * 10**6
# Larger files are mostly generated tables.
MAX_FILE_BYTES = 2**18
# One file in this many is held out.
VALIDATION_PERIOD = 20
# site-packages is a root of its own. Editing this package must not change the corpus.
EXCLUDED_DIRECTORIES = {"site-packages", "dist-packages", "__pycache__", "metagrad_optax"}


class Corpus(NamedTuple):
    """Two arrays of bytes that have no file in common, and a digest that identifies them."""

    training: np.ndarray
    validation: np.ndarray
    digest: str


def list_source_files(roots: Iterable[str]) -> list[Path]:
    """Return the `.py` files under `roots`, sorted by a hash of the path relative to the root.

    Every prefix of that order is a uniform sample of the installed packages.
    """
    entries = []
    for root in roots:
        for directory, subdirectories, names in os.walk(root):
            subdirectories[:] = set(subdirectories) - EXCLUDED_DIRECTORIES
            paths = (os.path.join(directory, name) for name in names if name.endswith(".py"))
            entries += [(hashlib.sha256(os.fsencode(p[len(root) :])).digest(), p) for p in paths]
    return [Path(path) for _, path in sorted(entries)]


def load_corpus(roots: Iterable[str] | None = None) -> Corpus:
    """Read the distinct source files under `roots`, by default those of this interpreter."""
    if roots is None:
        roots = {sysconfig.get_path("stdlib"), *site.getsitepackages()}
    training, validation, digests = bytearray(), bytearray(), set()
    for path in list_source_files(roots):
        try:
            source = path.read_bytes()
        except OSError:  # A broken link, or no read permission.
            continue
        digest = hashlib.sha256(source).digest()
        if len(source) > MAX_FILE_BYTES or digest in digests:
            continue
        digests.add(digest)
        is_held_out = int.from_bytes(digest) % VALIDATION_PERIOD == 0
        (validation if is_held_out else training).extend(source)
        if len(training) + len(validation) >= MAX_CORPUS_BYTES:
            break
    return Corpus(
        np.frombuffer(training, np.uint8),
        np.frombuffer(validation, np.uint8),
        hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16],
    )


def sample_sequences(tokens: np.ndarray, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Return an array of `shape` whose last axis holds disjoint slices of `tokens`, shuffled.

    A slice repeats only after every other slice has been used.
    """
    length = shape[-1]
    if len(tokens) < length:
        raise ValueError(
            f"The corpus needs at least {length} bytes in each split, got {len(tokens)}. "
            "Use a Python installation that has its source files."
        )
    sequences = tokens[: len(tokens) // length * length].reshape(-1, length)
    order = np.random.default_rng(seed).permutation(len(sequences))
    return sequences[np.resize(order, shape[:-1])]
