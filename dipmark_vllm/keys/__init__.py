"""The key config: reading it, changing it, and the tokenizers that its keys were made for."""
