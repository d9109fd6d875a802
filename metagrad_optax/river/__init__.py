"""river estimators based on `metagrad`. They need the `river` extra."""

from metagrad_optax.river.classifier import MetaGradClassifier
from metagrad_optax.river.regressor import MetaGradRegressor

__all__ = ["MetaGradClassifier", "MetaGradRegressor"]

# Pickles name the public path, so that the defining modules can move.
MetaGradClassifier.__module__ = MetaGradRegressor.__module__ = __name__
