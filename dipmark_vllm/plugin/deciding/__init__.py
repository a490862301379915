"""What becomes of a request: whether it is marked, and with which key. `policy.decide` settles that."""
