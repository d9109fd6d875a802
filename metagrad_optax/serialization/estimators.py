"""Upgrades the pickled attributes of the scikit-learn and river estimators.

Format 3 holds the public attributes, `_format`, and `_record`: a nested dictionary of arrays and
numbers with everything learned. Each function here converts one format to the next, except for
optimizer states, which `upgrade_state` converts when the record is loaded.
"""

from typing import Any

import numpy as np

from metagrad_optax.core import pickling
from metagrad_optax.serialization import combiner, records

Attributes = dict[str, Any]


def upgrade_attributes(attributes: Attributes) -> Attributes:
    """Return pickled attributes of any format in the current one, without `_format`."""
    attributes = dict(attributes)
    version = attributes.pop("_format", 1)
    pickling.check_format(version)
    for upgrade in (_upgrade_format_1, _upgrade_format_2)[version - 1 :]:
        attributes = upgrade(attributes)
    return attributes


def _upgrade_format_1(attributes: Attributes) -> Attributes:
    """Convert a scikit-learn estimator, which held the runner's `Result` as `_run`."""
    is_regressor = "quantile" in attributes
    attributes |= {"warm_start": False, "track": True, "rank": None}
    attributes |= {"delta": 1.0} if is_regressor else {"class_weight": None}
    # These two options accepted any truthy value.
    attributes |= {name: bool(attributes[name]) for name in ("fit_intercept", "shuffle")}
    run = attributes.pop("_run", None)
    if run is None:
        return attributes
    weights, offsets = np.asarray(run.params), attributes.pop("_offset")
    settings = {
        "width": len(offsets),
        "outputs": weights.shape[:-1],
        "intercept": attributes["fit_intercept"],
        "shifts": is_regressor,
        "rank": None,
        "track": True,
    }
    centre = {
        "columns": np.arange(len(offsets)),
        "offsets": offsets,
        "tolerances": np.zeros(len(offsets)),
        "target": attributes.pop("_target_offset"),
    }
    learner = {"weights": weights, "state": records.to_record(run.state)}
    # These equal the model's own weights, unless the user edited them.
    exposed_weights = {name: attributes.pop(name) for name in ("coef_", "intercept_")}
    model = {"settings": settings, "centre": centre, "early": None, "learner": learner}
    return attributes | {"_model": model, "_shown": exposed_weights}


def _upgrade_format_2(attributes: Attributes) -> Attributes:
    """Move the private attributes of any estimator into `_record`, under their current keys."""
    names = (
        "_model",
        "_shown",
        "_keyed",
        "_classes",
        "_state",
        "_loss_sum",
        "_weight_sum",
        "_rounds",
    )
    private = {name[1:]: attributes.pop(name) for name in names if name in attributes}
    record = _rename_keys(private, shown="exposed_weights", rounds="round_count")
    if "keyed" in record:
        record |= record.pop("keyed") | {"prediction_log": {}, "delays": {}}
    if "classes" in record:
        record["classes"] = list(record["classes"])
    if "model" in record:
        record["model"] = _upgrade_format_2_model(record["model"])
    if "state" in record:
        record["state"] = combiner.upgrade_format_2(record["state"])
    if "fit_intercept" in attributes:  # A linear model, which served the optimizer's own weights.
        attributes["horizon"] = 1
    return attributes | {"_record": record}


def _upgrade_format_2_model(model: Attributes) -> Attributes:
    config = _rename_keys(
        model["settings"],
        width="feature_count",
        outputs="output_shape",
        intercept="fit_intercept",
        shifts="center_targets",
    )
    learner = model["learner"]
    if config["rank"] == 0:
        learner = _rename_keys(
            learner,
            shared="global_state",
            averaged="averaged_round_count",
            clock="cumulative_penalty",
            charged="applied_penalties",
        )
    return {
        "config": config,
        "centering": _rename_keys(model["centre"], target="target_offset"),
        "warmup_buffer": model["early"],
        "learner": learner,
        "serving": None,
    }


def _rename_keys(mapping: Attributes, /, **new_keys: str) -> Attributes:
    return {new_keys.get(key, key): value for key, value in mapping.items()}
