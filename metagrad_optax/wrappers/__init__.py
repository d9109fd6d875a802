"""Turns a learner on arrays into an Optax transformation on pytrees."""
