"""Runs any optimizer over a stream of rows in a compiled loop."""
