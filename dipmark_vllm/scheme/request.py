"""One marked request, and the draw of its next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.scheme.sampling import Sampling, draw
from dipmark_vllm.scheme.siphash import keyed_values
from dipmark_vllm.scheme.watermark import Watermark

NOISE_BITS = 40  # the top bits of a position's noise pick its token; the kernels resample with the rest


@dataclass(frozen=True)
class Request:
    watermark: Watermark
    sampling: Sampling
    seed: int
    prompt_length: int

    @property
    def noise_key(self) -> bytes:
        """Noise is a hash of the position, so that a rerun, another slot or another rank draws alike."""
        return (self.seed % 2**64).to_bytes(8, "little") + b"dip draw"

    def next_token(
        self, logits: NDArray[np.floating], position: int, texture_key: Sequence[int] | None
    ) -> int:
        """The token after `position`, marked unless `texture_key` is None; 0 if none is possible."""
        tokens, p = self.sampling.distribution(logits)
        if not len(tokens):
            return 0
        if texture_key is not None:
            p = self.watermark.reweight(texture_key, tokens, p)
        noise = int(keyed_values(self.noise_key, [], [position])[0])
        return draw(tokens, p, (noise >> (64 - NOISE_BITS)) / 2**NOISE_BITS)
