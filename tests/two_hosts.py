"""One of two processes that train together: `python -m tests.two_hosts ADDRESS OUTPUT INDEX`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from tests.optimizers import CASES, make_gradients, run_steps

# One case for each public optimizer.
CASES_BY_FACTORY = {case.factory.__name__: case for case in reversed(CASES.values())}


def train(case, put_array=jax.numpy.asarray):
    params = np.full((4, 2), 1 / 8, np.float32)
    grads = [put_array(np.asarray(grad)) for grad in make_gradients(params, 6)]
    tx = case.make()
    return run_steps(tx, put_array(params), grads, update=jax.jit(tx.update))[0]


def run_processes(module, output_directory):
    """Run `module` as two hosts, and return the arrays that they save."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", module, address, str(output_directory / "out.npz")]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    processes = [subprocess.Popen([*command, str(index)], **options) for index in range(2)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return np.load(output_directory / "out.npz")


def connect_hosts(address, index):
    """Return the mesh of both hosts, and a function that splits an array's first axis over it."""
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("host",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P("host"))
    assert not sharding.is_fully_addressable

    def put_array(array):
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return mesh, put_array


def save_results(output, results):
    results = multihost_utils.process_allgather(results, tiled=True)
    if jax.process_index() == 0:
        np.savez(output, **results)


def main(address, output, index):
    _, put_array = connect_hosts(address, index)
    save_results(output, {name: train(case, put_array) for name, case in CASES_BY_FACTORY.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
