"""Generators other than vLLM. Their text is detected with the same key config."""
