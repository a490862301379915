"""The tokenizers that keys were made for: loading, converting, saving and comparing them."""
