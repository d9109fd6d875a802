"""Chooses the weights that a linear model serves while its labels are late.

A tracking learner is optimised for the next row, so its weights may be poor a few rows later. The
model therefore serves a mixture of candidate weights, which are evaluated as they would be used:
they are frozen, and then scored on a block of `horizon` rows.
"""
