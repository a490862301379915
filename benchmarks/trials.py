"""Trials of how well passages are found, and how often human text raises an alarm."""

import math
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from benchmarks.texts import corpus, marked_ids, word_tokens
from dipmark_vllm.detect.calibration import Calibration, calibrate, split
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.models import LanguageModel
from dipmark_vllm.scheme import Watermark, keyed_values, log_binomial_tail, texture_keys

TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "FacebookAI/xlm-roberta-base")
HUMAN_TOKENS = 5000


def passage_trials(key: DetectorKey, human: str, free: float, trials: int, log10_p: float = -10) -> float:
    """The share of human texts with a marked passage that are found.

    Each passage ends at the first token with which its count reaches `log10_p`. Its mark is spread evenly
    over all kinds of token, which is the worst case for the weights.
    """
    rng = np.random.default_rng(0)
    detector = Detector((key,))
    ids = key.tokenizer.encode(human[:1_000_000], add_special_tokens=False).ids
    marked = marked_ids(key.watermark, word_tokens(key.tokenizer), (trials, math.ceil(160 / free**2)), free)
    found = 0
    for reply in marked:
        passage = reply[: _tokens_to_reach(key.watermark, reply, log10_p)].tolist()
        first, at = rng.integers(len(ids) - HUMAN_TOKENS), rng.integers(HUMAN_TOKENS)
        text = ids[first : first + at] + passage + ids[first + at : first + HUMAN_TOKENS]
        found += detector.detect(text).verdict == "watermarked"
    return found / trials


def _tokens_to_reach(watermark: Watermark, reply: np.ndarray, log10_p: float) -> int:
    h = keyed_values(watermark.secret, texture_keys(reply, watermark.window), reply[watermark.window :])
    trials = np.arange(1, len(h) + 1) * watermark.trials_per_token
    log_p = log_binomial_tail(watermark.green(h).cumsum(), trials, watermark.green_chance)
    return int(np.flatnonzero(log_p <= log10_p * math.log(10))[0]) + 1 + watermark.window


def false_alarms(
    tokenizer: Tokenizer, name: str, texts: int, fresh_keys: int, model: LanguageModel | None = None
) -> Calibration:
    """With two keys, which differ in scheme and window, on texts long enough to be searched."""
    layered = Watermark(bytes(16))
    paper = replace(layered, secret=bytes(range(16)), scheme="paper", window=2)
    keys = (DetectorKey(mark.scheme, mark, tokenizer, model=model) for mark in (layered, paper))
    pieces = list(split(corpus(name), 500 if name == "Chinese" else 1200))
    spread_out = pieces[:: max(len(pieces) // texts, 1)][:texts]
    return calibrate(Detector(tuple(keys)), spread_out, fresh_keys=fresh_keys)
