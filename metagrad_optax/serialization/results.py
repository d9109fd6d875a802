"""Pickles a `Result`, and upgrades one that an earlier release saved."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from metagrad_optax.core import pickling, validation
from metagrad_optax.serialization.classes import publish_class
from metagrad_optax.serialization.states import upgrade_state

# The class path that formats 1 and 2 pickled for each identifier. Those pickles store fields by
# position, so these classes may rename or append fields, but not reorder them.
_LEGACY_PATHS = {
    "result": "online.result.Result",
    "carry": "online.result.Carry",
    "history": "online.result.History",
    "sparse_carry": "online.sparse_run.SparseCarry",
    "sparse_state": "online.table.TableState",
    "sparse_global_state": "online.sparse_loop.Shared",
}


def register_result_type[T: type](identifier: str) -> Callable[[T], T]:
    """Return a decorator that applies `register_state` and publishes the class's legacy path."""

    def register(result_type: T) -> T:
        publish_class(_LEGACY_PATHS[identifier], result_type)
        return pickling.register_state(identifier)(result_type)

    return register


def upgrade_result(result: Any, tx: optax.GradientTransformation, is_linear: bool = False) -> Any:
    """Return a dense run's result in the current format, ready to resume with `tx`.

    `is_linear` states that `run_linear` produced the result.
    """
    version = 1 if result.format is None else result.format
    if validation.is_traced(version) or version == pickling.FORMAT:
        return result
    pickling.check_format(version)
    template = tx.init(result.params)

    def upgrade_carry(carry: Any) -> Any:
        return carry._replace(state=upgrade_state(carry.state, template))

    rewind = result.rewind
    if rewind is not None:
        carry, row = rewind
        if is_linear and version == 1:  # Its rows had no sample weight.
            row = (*row, np.ones_like(row[1]))
        rewind = upgrade_carry(carry), row
    return result._replace(end=upgrade_carry(result.end), rewind=rewind, format=pickling.FORMAT)
