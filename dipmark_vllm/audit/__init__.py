"""The audit log: what became of each reply, sums of it, and the search for a reply's request."""
