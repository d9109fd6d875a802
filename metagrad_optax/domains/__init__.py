"""The convex sets that constrain the parameters: their projections and regret ranges."""
