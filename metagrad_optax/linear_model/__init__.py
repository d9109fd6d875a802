"""Linear models: `run_linear`, and the model that the scikit-learn and river adapters share."""
