"""Pickles a state by a stable identifier, so that its class can be moved or renamed."""

import collections
import functools
from collections.abc import Callable
from typing import Any

# The format version that this release writes.
FORMAT = 3

_STATE_TYPES: dict[str, Any] = {}


def check_format(version: int) -> None:
    """Raises ValueError if a later release wrote `version`."""
    if version > FORMAT:
        raise ValueError(
            f"This object was saved in format {version} by a later release, and this release "
            f"reads formats up to {FORMAT}. Upgrade metagrad-optax to open it."
        )


def register_state[T: type](identifier: str) -> Callable[[T], T]:
    """Returns a decorator that makes a NamedTuple pickle as `identifier` and its fields by name.

    The identifier and the field names are part of the format. The class and module names are not.
    """

    def register(state_type: Any) -> Any:
        _STATE_TYPES[identifier] = state_type
        return _set_identifier(state_type, identifier)

    return register


def _set_identifier(state_type: Any, identifier: str) -> Any:
    state_type._identifier = identifier
    state_type.__reduce__ = lambda state: (_load_state, (identifier, FORMAT, state._asdict()))
    return state_type


def get_identifier(state: Any) -> str | None:
    """Returns the identifier that the class of `state` was registered with, if any."""
    return getattr(type(state), "_identifier", None)


@functools.cache
def _make_outdated_type(identifier: str, field_names: tuple[str, ...]) -> Any:
    return _set_identifier(collections.namedtuple("OutdatedState", field_names), identifier)


def is_outdated(node: Any) -> bool:
    """Returns whether `node` is a loaded state whose fields no current class has."""
    identifier = get_identifier(node)
    return identifier is not None and type(node).__name__ == "OutdatedState"


def build_state(identifier: str, fields: dict[str, Any]) -> Any:
    """Returns the state, or a plain named tuple for `upgrade_state` if its fields have changed."""
    state_type = _STATE_TYPES.get(identifier)
    if state_type is None or set(state_type._fields) != set(fields):
        state_type = _make_outdated_type(identifier, tuple(fields))
    return state_type(**fields)


def _load_state(identifier: str, version: int, fields: dict[str, Any]) -> Any:
    """Unpickles a registered state. Its name and signature are part of the format."""
    check_format(version)
    return build_state(identifier, fields)


# Pickles name this function at the top level of the package, which re-exports it.
_load_state.__module__ = "metagrad_optax"
