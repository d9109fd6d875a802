"""Recomputes the peers' results, which the other benchmarks read from recorded CSV files."""
