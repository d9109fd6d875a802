"""The learning-rate tuner of the optimizers for networks. `docs/tuner.md` describes it."""
