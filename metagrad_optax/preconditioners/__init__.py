"""Representations of the covariance Σ, which accumulate gradients and multiply vectors by Σ.

Each holds a stack of *members*, where a member is a slave or a family of slaves. Every Σ starts as
the identity, and the caller scales it.
"""
