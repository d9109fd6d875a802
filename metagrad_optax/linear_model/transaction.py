"""Makes every call on an adapter atomic and thread-safe.

A call that changes an estimator runs on a draft, which is a shallow copy. One assignment then
commits the draft's attributes. If the call raises or is interrupted before that, the draft is
discarded, so nothing has to be undone.

A draft must therefore rebind attributes, and never modify an object that it shares with the
estimator. The exception is its `_model`, which is a `fork()` of the estimator's and follows the
same rule. For arrays that are too large to copy in each call, see `versioned_array`.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Self, cast

from metagrad_optax.streaming.interrupts import call_within

_ABSENT = object()


class Lockable:
    """Gives each instance the lock that `synchronized` and `atomic` hold."""

    _lock: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance._lock = threading.RLock()
        return instance


def copy_shallow[T](instance: T) -> T:
    """Return an object with the same attributes. Unlike `copy.copy`, it bypasses pickling."""
    copy = object.__new__(type(instance))
    copy.__dict__ = instance.__dict__.copy()
    return copy


def synchronized[F: Callable](method: F) -> F:
    """Decorate a method that reads an estimator, so that it never overlaps an `atomic` call."""

    @functools.wraps(method)
    def call_locked(self: Lockable, /, *args: Any, **kwargs: Any) -> Any:
        return call_within(self._lock, method, self, *args, **kwargs)

    return cast(F, call_locked)


def atomic[F: Callable](method: F) -> F:
    """Decorate a method that changes an estimator, so that it takes effect fully or not at all.

    Apply it to the public method: code that runs after the commit is not covered.
    """

    @functools.wraps(method)
    def call_on_draft(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        draft = copy_shallow(self)
        initial = draft.__dict__.copy()
        if "_model" in initial:
            draft._model = draft._model.fork()
        result = method(draft, *args, **kwargs)

        # Only changes are applied, which keeps an option that another thread has set meanwhile.
        final, current = draft.__dict__, self.__dict__
        changes = {name: x for name, x in final.items() if initial.get(name, _ABSENT) is not x}
        committed = current | changes
        for name in initial:
            if name not in final:
                committed.pop(name, None)
        try:
            self.__dict__ = committed
            return self if result is draft else result
        except BaseException:  # An interrupt between the commit and the return.
            self.__dict__ = current
            raise

    return synchronized(cast(F, call_on_draft))
