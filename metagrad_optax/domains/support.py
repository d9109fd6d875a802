"""Which optimizer accepts which domain, so that an error can name an alternative."""

from collections.abc import Callable
from types import NoneType
from typing import Any

from metagrad_optax.domains.ball import Ball
from metagrad_optax.domains.box import Box
from metagrad_optax.domains.prediction_bound import PredictionBound
from metagrad_optax.domains.simplex import Simplex

_SUPPORTED_DOMAINS: dict[str, tuple[Any, ...]] = {
    "metagrad_full": (Ball, Box, Simplex, PredictionBound),
    "metagrad_sketch": (Ball, PredictionBound),
    "metagrad_coordinate": (Box,),
    "ogd": (Ball, Box, Simplex),
    "metagrad": (Ball, Box, Simplex, Callable, NoneType),
}


def check_domain(optimizer_name: str, domain: Any) -> None:
    """Raises ValueError unless the factory called `optimizer_name` supports `domain`."""
    supported = _SUPPORTED_DOMAINS[optimizer_name]
    if isinstance(domain, supported):
        return
    others = [
        f"`{name}`" for name, types in _SUPPORTED_DOMAINS.items() if isinstance(domain, types)
    ]
    remedy = f" For that domain, use {' or '.join(others)}." if others else ""
    raise ValueError(
        f"`{optimizer_name}` requires a `domain` of type "
        f"{' or '.join(domain_type.__name__ for domain_type in supported)}, "
        f"got {type(domain).__name__}.{remedy}"
    )
