"""Enters context managers so that a `KeyboardInterrupt` cannot leave them open."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def call_within[T](
    context: AbstractContextManager, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Return `function(*args, **kwargs)`, called inside `context`.

    A `with` statement of several lines returns to its first line before it calls `__exit__`. If a
    debugger or trace function raises `KeyboardInterrupt` there, a lock stays held or a JAX setting
    stays changed. A statement on one line has no such point.
    """
    with context: return function(*args, **kwargs)  # noqa: E701  # fmt: skip


def call_with_setting[T](
    setting: Callable[[Any], AbstractContextManager],
    current_value: Any,
    new_value: Any,
    function: Callable[..., T],
    *args: Any,
) -> T:
    """Return `function(*args)`, called inside `setting(new_value)`, such as `jax.enable_x64(True)`.

    JAX's context managers are Python code, so an interrupt inside one can leave the setting
    changed. An outer context with `current_value` then restores it.
    """

    def call_with_new_value() -> T:
        return call_within(setting(new_value), function, *args)

    return call_within(setting(current_value), call_with_new_value)
