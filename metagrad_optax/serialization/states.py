"""Migrates an optimizer state from any released format to the current one."""

from typing import Any

import optax

from metagrad_optax.serialization import lr_tuner, metagrad, metagrad_format_2, records
from metagrad_optax.serialization.fields import convert_fields


def upgrade_state(saved: Any, like: optax.OptState) -> optax.OptState:
    """Returns the current form of an optimizer state that this or an earlier release saved.

    What the optimizer had learned is preserved, so the run resumes with no jump in its loss.

    >>> import flax.serialization, jax.numpy as jnp, optax, metagrad_optax as mg
    >>> tx, params = optax.chain(optax.clip(1.0), mg.metagrad()), jnp.zeros(3)
    >>> checkpoint = flax.serialization.to_bytes(tx.init(params))
    >>> state = mg.upgrade_state(flax.serialization.msgpack_restore(checkpoint), tx.init(params))
    >>> updates, state = tx.update(jnp.ones(3), state, params)

    Args:
        saved: The state as `flax.serialization.msgpack_restore`, Orbax with no target, or
            `pickle` returns it. It may be that of a chain or wrapper, or a tree that holds states.
            The state of `optax.adam` or `optax.adamw` gives its moments to `metagrad_adamw`.
        like: `tx.init(params)` for the same optimizer and options, in the same tree.

    Returns:
        A state with the structure, dtypes and sharding of `like`.

    Raises:
        ValueError: If `saved` is damaged, or is the state of another optimizer or of other
            parameters. The message names the field.
    """
    return records.restore(records.to_record(saved), like, migrate=_migrate_record)


def _migrate_record(record: records.Record, like: Any) -> records.Record:
    """Migrates the fields of one subtree. `restore` then visits its children."""
    record = convert_fields(record, like)
    for migration in (lr_tuner, metagrad, metagrad_format_2):
        if migration.needs_upgrade(record, like):
            return records.to_record(migration.upgrade(record, like))
    return record
