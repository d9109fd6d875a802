"""The optimizers compared, each as a function of its schedule and its weight decay."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from optax import contrib

import metagrad_optax as mg


@dataclasses.dataclass(frozen=True)
class Method:
    """An optimizer and the hyperparameters that are swept for it.

    Attributes:
        build: Maps a schedule, or a constant rate, and a weight decay to the optimizer.
        sweeps_rate: Whether it runs at its best rate. The others run at rate 1.
        sweeps_decay: Whether it then runs at its best weight decay.
    """

    build: Callable[[optax.ScalarOrSchedule, Any], optax.GradientTransformation]
    sweeps_rate: bool = False
    sweeps_decay: bool = False


def _bind_options(factory: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda rate, weight_decay: factory(rate, weight_decay=weight_decay, **options)


def _label_kernel(path: Any, leaf: jax.Array) -> contrib.MuonDimensionNumbers | None:
    """Returns the axes of a dense, convolution or attention kernel, and None for other leaves."""
    *_, module, name = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    if name != "kernel" or module == "head":
        return None
    split = 1 if module in ("query", "key", "value") else leaf.ndim - 1
    return contrib.MuonDimensionNumbers(tuple(range(split)), tuple(range(split, leaf.ndim)))


def _build_schedule_free(rate: optax.ScalarOrSchedule, weight_decay: Any) -> Any:
    return contrib.schedule_free(optax.adamw(rate, 0.0, weight_decay=weight_decay), rate)


ADAM, MUON = "Adam", "Muon"
OURS = METAGRAD_ADAMW, AVERAGED, METAGRAD_SOAP, METAGRAD_MUON = (
    "metagrad_adamw",
    "average=True",
    "metagrad_soap",
    "metagrad_muon",
)
METHODS = {
    ADAM: Method(_bind_options(optax.adamw), sweeps_rate=True),
    # Adam takes the other leaves, and `consistent_rms` makes one rate suit both.
    MUON: Method(
        _bind_options(
            contrib.muon,
            muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, _label_kernel),
            consistent_rms=0.2,
        ),
        sweeps_rate=True,
        sweeps_decay=True,
    ),
    METAGRAD_ADAMW: Method(_bind_options(mg.metagrad_adamw)),
    AVERAGED: Method(_bind_options(mg.metagrad_adamw, average=True)),
    METAGRAD_SOAP: Method(_bind_options(mg.metagrad_soap)),
    METAGRAD_MUON: Method(_bind_options(mg.metagrad_muon)),
    "Prodigy": Method(_bind_options(contrib.prodigy)),
    "Mechanic": Method(
        lambda rate, decay: contrib.mechanize(optax.adamw(rate, weight_decay=decay))
    ),
    "D-Adaptation": Method(_bind_options(contrib.dadapt_adamw)),
    "COCOB": Method(_bind_options(contrib.cocob)),
    "Schedule-free": Method(_build_schedule_free, sweeps_rate=True),
}
