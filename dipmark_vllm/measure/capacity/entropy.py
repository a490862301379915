"""The entropy of a step's sampling distribution, from the few logprobs that a server reveals."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr

from dipmark_vllm.scheme import Sampling

_TAIL_TOKENS = 2000


def step_entropy(top_logprobs: Sequence[float], sampling: Sampling) -> float:
    """Nats. The unlisted mass is taken to fall off as a power of the rank, from the last listed token."""
    top = np.sort(top_logprobs)[::-1]
    unlisted, last = 1 - np.exp(top).sum(), np.exp(top[-1])
    if unlisted > 1e-6 and last > 0:
        ranks = np.arange(len(top) + 1, len(top) + _TAIL_TOKENS)
        # The power at which an endless tail would hold the unlisted mass.
        tail = -(1 + len(top) * last / unlisted) * np.log(ranks / ranks[0])
        top = np.concatenate([top, tail + np.log(unlisted / np.exp(tail).sum())])
    return float(entr(sampling.distribution(top)[1]).sum())
