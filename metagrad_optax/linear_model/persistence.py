"""Pickles an adapter as its public attributes and a versioned record of plain arrays."""

import threading
from typing import Any, ClassVar

from metagrad_optax.core import pickling
from metagrad_optax.linear_model.transaction import Lockable, atomic, synchronized
from metagrad_optax.serialization.estimators import upgrade_attributes


class PersistentEstimator(Lockable):
    """The base class of every adapter. Its pickles open under any JAX version, on any device.

    The keys of a record are part of the format. The names of private attributes are not.
    """

    # The private attributes that the record replaces.
    _RECORDED_ATTRIBUTES: ClassVar[tuple[str, ...]]

    def _to_record(self) -> dict[str, Any]:
        """Return what the estimator has learned, as dictionaries of arrays and numbers."""
        raise NotImplementedError

    def _load_record(self, record: dict[str, Any]) -> None:
        """Set the private attributes from the output of `_to_record`."""
        raise NotImplementedError

    @synchronized
    def __getstate__(self) -> dict[str, Any]:
        excluded = ("_lock", *self._RECORDED_ATTRIBUTES)
        attributes = {name: x for name, x in vars(self).items() if name not in excluded}
        return attributes | {"_format": pickling.FORMAT, "_record": self._to_record()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).setdefault("_lock", threading.RLock())  # Protocols 0 and 1 bypass `__new__`.
        self._load_attributes(upgrade_attributes(state))

    @atomic
    def _load_attributes(self, attributes: dict[str, Any]) -> None:
        record = attributes.pop("_record")
        vars(self).update(attributes)
        self._load_record(record)
