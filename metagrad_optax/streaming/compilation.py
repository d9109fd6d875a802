"""Compiles the row-by-row loops. This is the only module that relies on private XLA behaviour.

Each optimisation here affects speed alone. If JAX rejects a program that uses one, the program is
compiled again with none. `tests/test_compilation.py` checks that each still has its effect.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

from metagrad_optax.streaming import devices
from metagrad_optax.streaming.interrupts import call_with_setting

# The number of programs that each cache of compiled loops holds. A process can map only a limited
# amount of machine code, so a loop over new functions or settings must evict old programs.
CACHE_SIZE = 24

# The compiler options for a program that contains fused kernels.
KERNEL_OPTIONS = {
    # A kernel cannot call a library.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # XLA uses a CPU's widest vectors only on request.
    "xla_cpu_prefer_vector_width": 512,
    # A kernel cannot split an operation between threads, and a sum vectorises only if left whole.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    # LLVM's level 3 unrolls a short loop instead of vectorising it, and also compiles for longer.
    "xla_backend_optimization_level": 2,
}
# The attributes of a call that XLA compiles to one kernel.
KERNEL_ATTRIBUTES = {"xla_cpu_small_call": "true", "inlineable": "false"}

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


class Program:
    """A jitted function that uses private XLA features, with an equivalent that uses none."""

    def __init__(self, optimized: Function, portable: Function) -> None:
        self.optimized: Function | None = optimized
        self.portable = portable

    def __call__(self, *args: Any) -> Any:
        if self.optimized is None:
            return self.portable(*args)
        try:
            return self.optimized(*args)
        except Exception as error:  # A removed feature can fail in tracing, lowering or compiling.
            reason = repr(error)
        outputs = self.portable(*args)  # An error that has another cause is raised again here.
        self.optimized = None
        logging.getLogger(__name__).warning(
            "JAX %s rejected an optimised loop, so a slower one is used: %.300s",
            jax.__version__,
            reason,
        )
        return outputs


def jit(function: Function, *, single_kernel: bool = False) -> Function:
    """Jit `function` for the default device. With `single_kernel`, call it outside any `jit`."""
    if not single_kernel:
        return jax.jit(function)
    fused = jax.jit(_fuse_into_kernel(function), compiler_options=KERNEL_OPTIONS)
    return Program(fused, jax.jit(function))


def jit_on_cpu(
    function: Function, *, single_kernel: bool = False, float64: bool = False
) -> Function:
    """Jit `function` for the local CPU and for a caller that waits for the result.

    An accelerator would synchronise with the host at every loop iteration, several times per row.

    Args:
        function: A function of host arrays.
        single_kernel: Whether to fuse all of `function` into one kernel.
        float64: Whether to enable 64-bit dtypes during each call.
    """
    if single_kernel:
        program = jit_kernels_on_cpu(lambda fuse: fuse(function))
    else:
        program = _make_cpu_program(function, function, None)

    def call_in_float64(*args: Any) -> Any:
        return call_with_setting(jax.enable_x64, jax.config.jax_enable_x64, True, program, *args)

    return call_in_float64 if float64 else program


def jit_kernels_on_cpu(build: Callable[[Decorator], Function]) -> Function:
    """Apply `jit_on_cpu` to `build(fuse)`, where `fuse(f)` makes a function `f` one kernel."""
    return _make_cpu_program(build(_fuse_into_kernel), build(lambda f: f), KERNEL_OPTIONS)


def _make_cpu_program(optimized: Function, portable: Function, options: dict | None) -> Function:
    sharding = jax.NamedSharding(jax.sharding.Mesh([devices.get_cpu_device()], "cpu"), jax.P())
    jit = functools.partial(jax.jit, in_shardings=sharding, out_shardings=sharding)
    program = Program(
        jit(_run_on_calling_thread(optimized), compiler_options=options), jit(portable)
    )
    return functools.partial(devices.call_without_mesh, program)


def _fuse_into_kernel(function: Function) -> Function:
    """Return `function` marked to compile to one CPU kernel, instead of one per operation.

    On narrow rows, launching those kernels takes longer than running them, so this halves the time
    per row. XLA does the same by itself for the smallest loops. It cannot for a function that
    sorts, scatters or calls a library, so this is only for the package's own code.
    """

    def call_fused(*args: Any) -> Any:
        # Imported while tracing, so that `Program` also handles the removal of this module.
        from jax.experimental.xla_metadata import set_xla_metadata

        outputs = jax.jit(function)(*args)
        return jax.tree.map(lambda output: set_xla_metadata(output, **KERNEL_ATTRIBUTES), outputs)

    return call_fused


def _run_on_calling_thread(function: Function) -> Function:
    """Return `function` with an unreachable host callback, which XLA removes.

    JAX dispatches a program to another thread, which takes longer than learning one row. Only a
    global setting disables that, but a program that contains a callback is exempt.
    """

    def call_host(output: jax.Array) -> jax.Array:
        return jax.pure_callback(lambda value: value, output, output)

    def call_synchronously(*args: Any) -> Any:
        (first, *rest), structure = jax.tree.flatten(function(*args))
        first = jax.lax.cond(False, call_host, lambda value: value, first)
        return jax.tree.unflatten(structure, [first, *rest])

    return call_synchronously
