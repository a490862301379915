"""The load test: what the mark costs a running server."""
