"""MetaGrad for Optax: optimizers with no learning rate to tune."""

from metagrad_optax.algorithms.lr_tuner.factory import metagrad_adamw, tune_learning_rate
from metagrad_optax.algorithms.lr_tuner.readers import effective_rates, eval_params, learned_rates
from metagrad_optax.algorithms.metagrad.factory import metagrad
from metagrad_optax.algorithms.muon.factory import metagrad_muon
from metagrad_optax.algorithms.ogd import ogd
from metagrad_optax.algorithms.published.factories import (
    metagrad_coordinate,
    metagrad_full,
    metagrad_sketch,
)
from metagrad_optax.algorithms.soap import metagrad_soap
from metagrad_optax.algorithms.squint import squint
from metagrad_optax.core.introspection import read_master, read_memories
from metagrad_optax.core.master import Master, Memories
from metagrad_optax.core.pickling import _load_state as _load_state
from metagrad_optax.diagnostics.bound import regret_bound
from metagrad_optax.diagnostics.plots import plot_master, plot_memories, plot_regret, plot_weights
from metagrad_optax.domains.ball import Ball
from metagrad_optax.domains.box import Box
from metagrad_optax.domains.prediction_bound import PredictionBound
from metagrad_optax.domains.simplex import Simplex
from metagrad_optax.linear_model.run import run_linear
from metagrad_optax.panel.result import PanelResult
from metagrad_optax.panel.run import run_panel
from metagrad_optax.serialization.states import upgrade_state
from metagrad_optax.streaming.errors import StreamError
from metagrad_optax.streaming.result import History, Result
from metagrad_optax.streaming.runner import run_online

__version__ = "0.3.0"

__all__ = [
    "Ball",
    "Box",
    "History",
    "Master",
    "Memories",
    "PanelResult",
    "PredictionBound",
    "Result",
    "Simplex",
    "StreamError",
    "effective_rates",
    "eval_params",
    "learned_rates",
    "metagrad",
    "metagrad_adamw",
    "metagrad_coordinate",
    "metagrad_full",
    "metagrad_muon",
    "metagrad_sketch",
    "metagrad_soap",
    "ogd",
    "plot_master",
    "plot_memories",
    "plot_regret",
    "plot_weights",
    "read_master",
    "read_memories",
    "regret_bound",
    "run_linear",
    "run_online",
    "run_panel",
    "squint",
    "tune_learning_rate",
    "upgrade_state",
]
