"""Clients of a running server: load test, canary and capacity."""
