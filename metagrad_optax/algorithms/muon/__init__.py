"""Muon under the tuner. `docs/tuner.md` describes it."""
