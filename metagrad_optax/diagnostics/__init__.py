"""Plots of a run, and the regret bound."""
