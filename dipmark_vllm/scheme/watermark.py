"""A secret with its scheme: how it reweights a distribution, and which tokens it calls green."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipmark_vllm.scheme import reweight
from dipmark_vllm.scheme.siphash import keyed_values

SchemeName = Literal["layered", "paper"]


@dataclass(frozen=True)
class Watermark:
    """The defaults of `window`, `layers` and `gamma` are frozen with format 1."""

    secret: bytes = field(repr=False)
    scheme: SchemeName = "layered"
    window: int = 3
    layers: int = 32  # `layered` only
    alpha: float = 0.45  # `paper` only
    gamma: float = 0.5  # `paper` only

    def reweight(self, texture_key: ArrayLike, tokens: ArrayLike, p: reweight.Masses) -> reweight.Masses:
        """The marked distribution over `tokens`, whose probabilities `p` sum to 1."""
        h = keyed_values(self.secret, texture_key, tokens)
        if self.scheme == "paper":
            return reweight.paper(p, np.lexsort((np.asarray(tokens), h)), self.alpha)
        return reweight.layered(p, h, self.layers)

    def green(self, h: NDArray[np.uint64]) -> NDArray[np.uint8]:
        """How many of each token's `trials_per_token` outcomes are green."""
        if self.scheme == "paper":
            return (h >= np.uint64(int(Fraction(self.gamma) * 2**64))).astype(np.uint8)
        return np.bitwise_count(h & np.uint64(2**self.layers - 1))

    @property
    def trials_per_token(self) -> int:
        return 1 if self.scheme == "paper" else self.layers

    @property
    def green_chance(self) -> float:
        """The chance of a green outcome in text that this secret did not mark."""
        return 1 - self.gamma if self.scheme == "paper" else 0.5
