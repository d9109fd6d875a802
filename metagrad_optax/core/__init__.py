"""What all algorithms share: the master, the slave and utilities. Slaves are on the last axis."""
