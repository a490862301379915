"""A token from logits: the NumPy drawer and the Triton one. Nothing here imports vLLM."""
