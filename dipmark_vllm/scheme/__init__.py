"""Format 1 of the watermark in NumPy: its one readable statement. docs/format.md is the contract."""

from dipmark_vllm.scheme.binomial import log_binomial_tail
from dipmark_vllm.scheme.history import History, scored_positions, texture_keys
from dipmark_vllm.scheme.request import Request
from dipmark_vllm.scheme.sampling import Sampling, draw
from dipmark_vllm.scheme.siphash import keyed_values
from dipmark_vllm.scheme.watermark import Watermark

__all__ = [
    "History",
    "Request",
    "Sampling",
    "Watermark",
    "draw",
    "keyed_values",
    "log_binomial_tail",
    "scored_positions",
    "texture_keys",
]
