"""The scikit-learn linear models and the forecast combiner. They need the `sklearn` extra."""

from metagrad_optax.sklearn.classifier import MetaGradClassifier
from metagrad_optax.sklearn.combiner import ForecastCombiner
from metagrad_optax.sklearn.regressor import MetaGradRegressor

__all__ = ["ForecastCombiner", "MetaGradClassifier", "MetaGradRegressor"]

# Pickles name the public path, so that the defining modules can move.
ForecastCombiner.__module__ = MetaGradClassifier.__module__ = __name__
MetaGradRegressor.__module__ = __name__
