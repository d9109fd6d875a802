"""The interface between a learner and the Optax wrapper."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax

from metagrad_optax.wrappers.layouts import FlatLayout, Layout


class RoundInputs(NamedTuple):
    """One round, in the learner's layout and relative to the domain's centre.

    Attributes:
        gradient: The gradient, including any weight decay.
        point: The parameters at which it was computed.
        origin: The paper's w₁, plus every change that other code has made to the parameters
            since. Learners store their points as offsets from it, and may move it to their point.
        domain: This round's domain, or None.
        next_domain: The next round's domain, or None.
        value: The loss, if given.
        features: This round's features, if given.
        next_features: The next round's features, if given.
    """

    gradient: Any
    point: Any
    origin: Any
    domain: Any
    next_domain: Any
    value: jax.Array | None
    features: Any
    next_features: Any


class Learner(abc.ABC):
    """An online learning algorithm. Subclasses are frozen dataclasses, registered as pytrees."""

    layout: ClassVar[Layout] = FlatLayout()
    # The keywords of `update` that the learner uses, among the last three fields of `RoundInputs`.
    extra_arg_names: ClassVar[tuple[str, ...]] = ()
    # The remedy to suggest for a state over `MAX_STATE_SIZE`, or None if there is no limit.
    size_limit_remedy: ClassVar[str | None] = None

    @abc.abstractmethod
    def init(self, initial_point: Any) -> Any:
        """Returns the state before the first round."""

    @abc.abstractmethod
    def update(self, state: Any, inputs: RoundInputs) -> tuple[Any, Any]:
        """Returns the new state and the next point."""

    def has_moved_origin(self, old: Any, new: Any, inputs: RoundInputs) -> jax.Array | None:
        """Returns whether the update from `old` to `new` made its point the origin, if one can."""
        return None


def static_field() -> Any:
    """Returns a dataclass field that determines shapes or code, which `jit` must not trace."""
    return dataclasses.field(metadata={"static": True})
