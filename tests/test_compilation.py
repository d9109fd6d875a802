"""Each private XLA feature still has its effect, and its removal would cost only speed.

A failure of a test of an effect means that JAX has changed: `streaming/compilation.py` needs an
update, although results are still correct.
"""

import functools
import re
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from scipy import sparse

import metagrad_optax as mg
from metagrad_optax.linear_model import dense_learner, sparse_program
from metagrad_optax.sklearn import MetaGradRegressor
from metagrad_optax.streaming import compilation
from tests import streams

MATRIX = np.ones((512, 512), np.float32)
X, Y = streams.make_correlated_data(np.random.default_rng(0), 200, 4, 0.3)
WIDE = sparse.csr_array(np.c_[X, np.eye(200, 600)])


class CompiledCode(NamedTuple):
    hlo: str
    llvm_ir: str
    kernel_count: int


def run_reductions(matrix):
    """Run a loop that XLA by default splits between threads, kernels and library calls."""

    def add_sums(_, m):
        return m + 1e-9 * jnp.sum(m * m[0], axis=-1, keepdims=True) + 1e-9 * jnp.sum(m)

    return jax.lax.fori_loop(0, matrix[0, 0].astype(int), add_sums, matrix)


@pytest.fixture
def compile_code(tmp_path_factory):
    """Return a function that compiles a jitted function and reads the code that XLA generated."""

    def compile_and_read(jitted, *args):
        directory = tmp_path_factory.mktemp("xla_dump")
        options = {"xla_dump_to": str(directory), "xla_dump_emitter_re": "llvm"}
        hlo = jitted.lower(*args).compile(options).as_text()
        llvm_ir = "".join(path.read_text() for path in directory.glob("*.ll"))
        return CompiledCode(hlo, llvm_ir, len(list(directory.glob("*.o"))))

    # A program that is loaded from the persistent cache generates no code.
    was_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield compile_and_read
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()


@pytest.fixture
def program_calls(monkeypatch):
    """Return a list that gains the program and the arguments of each call."""
    calls, call_program = [], compilation.Program.__call__

    def record_call(program, *args):
        calls.append((program, args))
        return call_program(program, *args)

    monkeypatch.setattr(compilation.Program, "__call__", record_call)
    return calls


def test_the_kernel_options_have_their_effects(compile_code):
    program = compilation.jit(run_reductions, single_kernel=True)
    optimized, portable = (compile_code(f, MATRIX) for f in (program.optimized, program.portable))
    assert optimized.kernel_count == 1 < portable.kernel_count
    for library_call_or_split in ("ynn", "outer_dimension_partitions", "reduce-window"):
        assert library_call_or_split not in optimized.hlo
    assert set(re.findall(r'"prefer-vector-width"="(\d+)"', optimized.llvm_ir)) == {"512"}


def test_a_cpu_program_finishes_on_the_calling_thread():
    def multiply_repeatedly(matrix):
        return jnp.linalg.matrix_power(matrix / len(matrix), 2**10)

    def is_always_ready(program):
        return all(program(MATRIX).is_ready() for _ in range(5))

    assert is_always_ready(compilation.jit_on_cpu(multiply_repeatedly))
    assert not is_always_ready(jax.jit(multiply_repeatedly))


@pytest.mark.parametrize(
    ("features", "horizon", "max_kernel_count"),
    [(X, 1, 1), (X, 9, 1), (WIDE, 1, 4)],
    ids=["dense", "serving", "sparse"],
)
@pytest.mark.slow
def test_the_estimators_loops_are_fused(
    features, horizon, max_kernel_count, compile_code, program_calls
):
    model = MetaGradRegressor(horizon=horizon).partial_fit(features, Y)
    program_calls.clear()
    model.partial_fit(features[:9], Y[:9])
    [(program, args)] = program_calls
    assert program.optimized is not None
    code = compile_code(program.optimized, *args)
    assert 1 <= code.kernel_count <= max_kernel_count
    assert "callback" not in code.hlo.split("ENTRY")[1]


@pytest.mark.slow
@pytest.mark.parametrize("feature_count", [128, 300])
def test_a_wide_run_is_one_kernel(feature_count, compile_code, program_calls, rng):
    """XLA splits a loop that has independent operations on large arrays."""
    rows = rng.normal(size=(3, feature_count))
    mg.run_linear(mg.metagrad(), rows, rows[:, 0], "squared")
    program, args = program_calls[0]
    assert compile_code(program.optimized, *args).kernel_count == 1


def test_a_round_does_not_transpose_the_sketch(default_cpu):
    """If the SVD's column-major layout spreads to the loop's state, a round is 5 times slower."""
    tx, params = mg.metagrad(rank=10, track=False), jnp.zeros(40)

    def run_rounds(state, gradients):
        return jax.lax.scan(lambda state, x: tx.update(x, state)[::-1], state, gradients)

    lowered = jax.jit(run_rounds).lower(jax.eval_shape(tx.init, params), jnp.ones((2, 40)))
    loops = [line for line in lowered.compile().as_text().splitlines() if " while(" in line]
    assert any("[23,23]{1,0}" in line for line in loops)
    assert not any("[23,23]{0,1}" in line for line in loops)


def remove_option(monkeypatch):
    monkeypatch.setitem(compilation.KERNEL_OPTIONS, "xla_cpu_removed_option", True)


def remove_metadata_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.xla_metadata", None)


@pytest.mark.parametrize("remove_feature", [remove_option, remove_metadata_module])
def test_a_removed_feature_falls_back_to_plain_jit(remove_feature, monkeypatch, caplog):
    remove_feature(monkeypatch)
    for jit in (compilation.jit, compilation.jit_on_cpu):
        program = jit(lambda x: 2 * x, single_kernel=True)
        assert [program(np.float32(x)) for x in (1, 2)] == [2, 4]
    assert caplog.text.count("a slower one is used") == 2


def test_an_error_in_the_function_does_not_disable_the_optimizations():
    program = compilation.jit(lambda x: x @ x, single_kernel=True)
    with pytest.raises(TypeError, match="dot_general"):
        program(np.ones((2, 3)))
    assert program.optimized is not None


@pytest.mark.exhaustive
@pytest.mark.parametrize("features", [X, WIDE], ids=["dense", "sparse"])
def test_the_estimators_learn_the_same_without_an_option(features, monkeypatch, caplog):
    expected = MetaGradRegressor().partial_fit(features, Y).predict(features)
    remove_option(monkeypatch)
    for module, name in ((dense_learner, "_compile_loop"), (sparse_program, "compile_loop")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    actual = MetaGradRegressor().partial_fit(features, Y).predict(features)
    assert "a slower one is used" in caplog.text
    np.testing.assert_allclose(actual, expected, atol=1e-3)
