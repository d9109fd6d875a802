"""Time, compile time and peak memory of every optimizer through every interface."""
