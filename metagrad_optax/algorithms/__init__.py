"""The algorithms, each with its state, its update and its Optax factory."""
