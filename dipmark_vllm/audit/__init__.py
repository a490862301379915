"""The audit log: what became of each reply, and sums of it."""
