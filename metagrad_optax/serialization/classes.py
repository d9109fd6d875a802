"""The class paths that pickles of formats 1 and 2 name, and what each one loads as.

A state loads as the current class with its identifier if, after renaming, the fields are the same.
Otherwise it loads as a plain named tuple, for `upgrade_state` to read. From format 3 on, pickles
hold the identifier and no class path (see `core.pickling`), so these tables are final.
"""

import collections
import sys
import types
from typing import Any

from metagrad_optax.core import pickling
from metagrad_optax.serialization import metagrad_format_2
from metagrad_optax.serialization.fields import rename_fields

_WRAPPER_FIELDS = "learner origin expected_params domain_centre"

# Class paths in formats 1 and 2: the current identifier, and the fields in those formats.
_CURRENT_CLASSES = {
    "core.controller.Controller paper.controller.Controller": (
        "published.controller",
        "weights reach reach_sum reach_ratios epoch_reach",
    ),
    "curvature.full.Curvature curvature.base.Curvature": (
        "curvature",
        "factors sketch_basis sketch_rows sketch_fill diagonal_root",
    ),
    "learners.coordinate.Coordinates paper.coordinate.Coordinates": (
        "published.coordinate",
        "controller slave_offsets slave_precisions",
    ),
    "learners.ogd.DescentState paper.ogd.DescentState": ("ogd", "rounds_seen longest_gradient"),
    "learners.paper.PaperState paper.matrix.PaperState": (
        "published.matrix",
        "controller slave_offsets curvature prior_width",
    ),
    "learners.squint.SquintState paper.squint.SquintState": (
        "squint",
        "expert_prior pair_weights reach",
    ),
    "optimizers.flat.FlatState transforms.flat.FlatState": ("wrapper", _WRAPPER_FIELDS),
    "optimizers.leafwise.LeafwiseState transforms.leafwise.LeafwiseState": (
        "wrapper",
        f"{_WRAPPER_FIELDS} prior_width",
    ),
    "transforms.diagonal.DiagonalState": (
        "wrapper",
        "shared table_columns estimates origin expected_params",
    ),
    "untuned.coupled.Matrices": ("metagrad.coupled", "steady drifting"),
    "untuned.estimates.Estimates": (
        "metagrad.gradient_statistics",
        "largest_sizes gradient_sums releases",
    ),
    "untuned.learner.Part": ("metagrad.leaf", "scales estimates slave_lines curvature"),
    "untuned.learner.Shared": (
        "metagrad.global",
        "usual mixture first_radius from_zero curvature_sum largest_unit forgetting",
    ),
    "untuned.mixture.Mixture": ("metagrad.mixture", "slave_weights regret_squares coefficients"),
    "untuned.model.Usual": (
        "metagrad.loss_statistics",
        "rounds_learned usual_slope usual_loss usual_distance losses_ignored",
    ),
    "untuned.scales.Scales": ("metagrad.scaling", "usual_sizes signed_counts units"),
    "untuned.whole.WholeState": ("metagrad.flat", "shared part outward"),
}

# Class path: fields. These have no current class.
_REMOVED_CLASSES = {
    # Format 1.
    "core.rates.RatesState": "scales first_rate rounds_tuned last_multiplier peak_multiplier",
    "core.scale.ScaleState": (
        "log_scale slave_log_scales slave_weights slope_count slope_norm precision"
    ),
    "core.units.Units": "coordinate_scales scale_evidence slope_scale loss_scale",
    "core.window.Window": "weights central_radius haste",
    "learners.free.FreeState": "units window slave_lines curvature outward",
    "optimizers.surge.SurgeState": "typical_step",
    "optimizers.tuner.TunerState": "base_state displacement tuning",
    # Format 2.
    "curvature.kronecker.Factor": "gram basis",
    "transforms.soap.SoapState": "count gradient_mean rotated_variances kronecker_factors",
    "transforms.tuner.TunerState": "base_state tuning_origin origin_placed iterate_average tuning",
    "tuner.conditions.Conditions": (
        "slopes_seen last_slope last_change irregularity steepness usual_log_steepness"
    ),
    "tuner.rates.RatesState": (
        "scales conditions usual_log_scales first_rate farthest rounds_tuned rounds_weighted "
        "last_multiplier peak_multiplier"
    ),
    "tuner.scale.ScaleState": "log_scale slave_log_scales slave_weights slope_count slope_size",
}


def _build_state(identifier: str, fields: dict[str, Any]) -> Any:
    """Returns the current state. The two leafwise wrappers held fields that the learner now has."""
    if identifier == "wrapper" and ("shared" in fields or "prior_width" in fields):
        learner = fields.get("learner")
        fields = {"domain_centre": None} | fields
        fields["learner"] = {} if learner is None else learner._asdict()
        fields = rename_fields(identifier, fields)
        learner_identifier = pickling.get_identifier(learner) or "metagrad.leafwise"
        fields["learner"] = _build_state(learner_identifier, fields["learner"])
    if identifier == "metagrad.global":  # `read_master` then works before `upgrade_state`.
        fields = fields | dict.fromkeys(metagrad_format_2.NEW_FIELDS)
    return pickling.build_state(identifier, rename_fields(identifier, fields))


def _make_loader(identifier: str, field_names: str) -> type:
    """Returns a class whose constructor, which `pickle` calls, returns the loaded state."""
    released_type = collections.namedtuple("ReleasedState", field_names)  # type: ignore[misc]

    def load_state(_: type, *values: Any) -> Any:
        return _build_state(identifier, released_type(*values)._asdict())

    # Pickle protocols 0 and 1 bypass `__new__`, and so load an instance of this named tuple.
    return type("ReleasedState", (released_type,), {"__new__": load_state})


def publish_class(path: str, state_type: type) -> None:
    """Makes `pickle` resolve `path`, such as "paper.ogd.DescentState", to `state_type`."""
    *packages, class_name = path.split(".")
    module_name = "metagrad_optax"
    for package in packages:  # The import system requires every parent package too.
        module_name += f".{package}"
        sys.modules.setdefault(module_name, types.ModuleType(module_name))
    setattr(sys.modules[module_name], class_name, state_type)


def publish_released_classes() -> None:
    """Publishes every path above. `pickle.load` imports this package before it resolves one."""
    for paths, (identifier, field_names) in _CURRENT_CLASSES.items():
        for path in paths.split():
            publish_class(path, _make_loader(identifier, field_names))
    for path, field_names in _REMOVED_CLASSES.items():
        publish_class(path, _make_loader(path, field_names))
