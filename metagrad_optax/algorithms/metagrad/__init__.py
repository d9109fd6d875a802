"""`metagrad()`, the optimizer with no hyperparameter to tune. `docs/metagrad.md` derives it."""
