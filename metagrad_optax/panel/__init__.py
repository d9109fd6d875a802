"""`run_panel`: the dense learner of `run_linear` on many series at once."""
