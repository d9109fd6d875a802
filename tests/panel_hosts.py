"""One of two processes that share a panel: `python -m tests.panel_hosts ADDRESS OUTPUT INDEX`."""

import sys

import jax
import numpy as np
import pytest

import metagrad_optax as mg
from tests import two_hosts

SERIES_COUNT, ROW_COUNT, FEATURE_COUNT = 8, 60, 3


def make_panel():
    """Return series with different weights, and columns of different scales."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(SERIES_COUNT, ROW_COUNT, FEATURE_COUNT))
    y = np.sum(X * 2 * rng.normal(size=(SERIES_COUNT, 1, FEATURE_COUNT)), axis=2)
    return X * [1, 100, 0.01], y + 0.1 * rng.normal(size=y.shape)


def run_two_calls(put_array, mesh):
    """Run host arrays, and then arrays from `put_array`, in which series 6 fails."""
    (X, y), tx = make_panel(), mg.metagrad()
    labels = np.where(np.abs(y) < 0.2, np.nan, np.sign(y))
    first = mg.run_panel(tx, X, labels, mesh=mesh)
    X[6, 20], labels[6, 20] = np.inf, 1
    return mg.run_panel(tx, put_array(X), put_array(labels), resume=first)


def main(address, output, index):
    mesh, put_array = two_hosts.connect_hosts(address, index)
    result = run_two_calls(put_array, mesh)
    assert result.find_failures() == ({6: 20} if jax.process_index() else {})
    with pytest.raises(ValueError, match="multiple of the mesh's 2 devices"):
        mg.run_panel(mg.metagrad(), *(x[:3] for x in make_panel()), "squared", mesh=mesh)
    names = "predictions", "params", "failed_rows"
    two_hosts.save_results(output, {name: getattr(result, name) for name in names})


if __name__ == "__main__":
    main(*sys.argv[1:])
