"""Weights that need no model. The text itself shows where the sampler is likely to have had a choice.

The rest of a word is mostly forced, and so is a phrase that has come before. A rare word was a real choice.
`python -m benchmarks.evaluation.fit_weights` fits the factors.
"""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.positions import Places
from dipmark_vllm.detect.texts import Ids
from dipmark_vllm.detect.token_kinds import Kinds

Classes = NDArray[np.uint8]

LEVELS = 7  # the highest weight
RANKS = (300, 600, 2000, 8000)  # most tokenizers give their commonest tokens the lowest ids
LONGEST_REPEAT = 3  # tokens
FACTORS_FILE = Path(__file__).with_name("text_weights.json")

_REACH = 512  # tokens within which a repeat counts
_CHUNK_BITS = 16  # a place in a chunk and a hash share 32 bits, which sort fast
_ODD = np.uint32(0x9E3779B1)
_BACKS = np.arange(LONGEST_REPEAT, dtype=np.int32)[:, None]
_FACTORS = {name: np.array(row, np.float32) for name, row in json.loads(FACTORS_FILE.read_bytes()).items()}


def text_weights(ids: Ids, kinds: Kinds, part_starts: Places) -> NDArray[np.int8]:
    """For every token, from 0 to LEVELS."""
    weights = np.full(len(ids), LEVELS, np.float32)
    for name, classes in features(ids, kinds, part_starts).items():
        weights *= _FACTORS[name].take(classes)
    return np.minimum(np.rint(weights, out=weights), LEVELS).astype(np.int8)


def features(ids: Ids, kinds: Kinds, part_starts: Places) -> dict[str, Classes]:
    """Each token's class under each factor."""
    kind_and_rank = kinds * np.uint8(len(RANKS) + 1)
    for rank in RANKS:
        kind_and_rank += ids >= rank
    repeated = _repeated_lengths(ids, part_starts)
    repeats = repeated * np.uint8(LONGEST_REPEAT + 1) + _of_token_before(repeated)
    return {
        "the token's kind and rank": kind_and_rank,
        "the same of the token before": _of_token_before(kind_and_rank),
        "the kinds of both": kinds * np.uint8(16) + _of_token_before(kinds),
        "how much of both came before": repeats,
        "the kind, and how much came before": kinds * np.uint8(LONGEST_REPEAT + 1) + repeated,
    }


def _of_token_before(classes: Classes) -> Classes:
    return np.concatenate([classes[-1:], classes[:-1]])


def _repeated_lengths(ids: Ids, part_starts: Places) -> Classes:
    """For each token, how many of the tokens that end with it came a little earlier in its part.

    Hashes stand in for the tokens. A wrong guess costs a little power, and is the same in any batch.
    """
    lengths = np.zeros(len(ids), np.uint8)
    overlap = _REACH + LONGEST_REPEAT
    for first in range(0, len(ids), (1 << _CHUNK_BITS) - overlap):
        start = max(first - overlap, 0)
        chunk = ids[start : start + (1 << _CHUNK_BITS)]
        edges = np.minimum(np.maximum(part_starts - start, 0), len(chunk))
        places = np.arange(len(chunk), dtype=np.int32)
        tokens_before = places - edges[:-1].astype(np.int32).repeat(edges[1:] - edges[:-1])

        hashes = np.empty(
            (LONGEST_REPEAT, len(chunk)), np.uint32
        )  # of the last token, the last two, and so on
        hashes[0] = chunk * _ODD
        for back in range(1, LONGEST_REPEAT):
            hashes[back] = hashes[back - 1]
            hashes[back, back:] ^= chunk[:-back]
            hashes[back] *= _ODD
        reaches = np.minimum(tokens_before - _BACKS, _REACH)
        found = (_distances(hashes) <= reaches).sum(axis=0, dtype=np.uint8)
        lengths[first : start + len(chunk)] = found[first - start :]
    return lengths


def _distances(hashes: NDArray[np.uint32]) -> NDArray[np.int32]:
    """How far back in its row the high bits of each hash last occurred, or else a distance beyond reach."""
    low_bits, length = np.uint32((1 << _CHUNK_BITS) - 1), hashes.shape[1]
    tagged = hashes & ~low_bits | np.arange(length, dtype=np.uint32)
    tagged.sort()
    earlier, later = tagged.ravel()[:-1], tagged.ravel()[1:]
    is_pair = earlier ^ later <= low_bits
    is_pair[length - 1 :: length] = False  # the end of one row, and the start of the next
    (pairs,) = is_pair.nonzero()
    distances = np.full(hashes.size, low_bits, np.int32)
    distances[pairs // length * length + (later[pairs] & low_bits)] = later[pairs] - earlier[pairs]
    return distances.reshape(hashes.shape)
