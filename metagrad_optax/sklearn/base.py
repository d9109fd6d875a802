"""The base class of the scikit-learn estimators."""

from typing import Any, Self

from sklearn.base import BaseEstimator

from metagrad_optax.linear_model.persistence import PersistentEstimator
from metagrad_optax.linear_model.transaction import atomic


class AtomicEstimator(PersistentEstimator, BaseEstimator):
    """A scikit-learn estimator with atomic calls and versioned pickles."""

    @atomic
    def set_params(self, **params: Any) -> Self:
        """Set options, as `BaseEstimator.set_params` does. If a name is invalid, none is set."""
        return super().set_params(**params)

    def _get_feature_names(self) -> Any:
        return vars(self).get("feature_names_in_")
