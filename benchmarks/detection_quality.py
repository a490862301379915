"""How well passages are found, and how often human text raises an alarm.

python -m benchmarks.detection_quality
"""

import math
from dataclasses import replace

import numpy as np
import typer
from tokenizers import Tokenizer

from benchmarks.detection_texts import CORPORA, corpus, marked_ids, word_tokens
from dipmark_vllm.detect.calibration import Calibration, calibrate, split
from dipmark_vllm.detect.detector import Detector, DetectorKey
from dipmark_vllm.keys.tokenizers import load_tokenizer
from dipmark_vllm.scheme import Watermark, keyed_values, log_binomial_tail, texture_keys

TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "FacebookAI/xlm-roberta-base")
HUMAN_TOKENS = 5000


def passage_trials(
    key: DetectorKey, human: str, free: float, trials: int, log10_p: float = -10
) -> tuple[float, float]:
    """The share of passages found in human text, and their median overlap (intersection over union).

    Each passage ends at the first token with which it alone reaches `log10_p`: the hardest case.
    """
    rng = np.random.default_rng(0)
    detector = Detector((key,))
    ids = key.tokenizer.encode(human[:1_000_000], add_special_tokens=False).ids
    marked = marked_ids(key.watermark, word_tokens(key.tokenizer), (trials, math.ceil(160 / free**2)), free)
    overlaps = []
    for reply in marked:
        passage = reply[: _tokens_to_reach(key.watermark, reply, log10_p)].tolist()
        first, at = rng.integers(len(ids) - HUMAN_TOKENS), rng.integers(HUMAN_TOKENS)
        text = ids[first : first + at] + passage + ids[first + at : first + HUMAN_TOKENS]
        found = {token for each in detector.detect(text).passages for token in range(each.start, each.end)}
        true = set(range(at, at + len(passage)))
        overlaps.append(len(found & true) / len(found | true))
    return float(np.mean(np.array(overlaps) > 0)), float(np.median(overlaps))


def _tokens_to_reach(watermark: Watermark, reply: np.ndarray, log10_p: float) -> int:
    h = keyed_values(watermark.secret, texture_keys(reply, watermark.window), reply[watermark.window :])
    trials = np.arange(1, len(h) + 1) * watermark.trials_per_token
    log_p = log_binomial_tail(watermark.green(h).cumsum(), trials, watermark.green_chance)
    return int(np.flatnonzero(log_p <= log10_p * math.log(10))[0]) + 1 + watermark.window


def false_alarms(tokenizer: Tokenizer, name: str, texts: int, fresh_keys: int) -> Calibration:
    """With two keys, which differ in scheme and window, on texts long enough to be searched."""
    layered = Watermark(bytes(16))
    paper = replace(layered, secret=bytes(range(16)), scheme="paper", window=2)
    detector = Detector((DetectorKey("layered", layered, tokenizer), DetectorKey("paper", paper, tokenizer)))
    pieces = list(split(corpus(name), 500 if name == "Chinese" else 1200))
    return calibrate(detector, pieces[:: max(len(pieces) // texts, 1)][:texts], fresh_keys=fresh_keys)


def main(trials: int = 400, texts: int = 400, fresh_keys: int = 100) -> None:
    tokenizers = {name: load_tokenizer(name) for name in TOKENIZERS}
    print(f"A passage in {HUMAN_TOKENS:,} human tokens: share found, median overlap")
    for scheme in ("layered", "paper"):
        key = DetectorKey(scheme, Watermark(bytes(16), scheme), tokenizers[TOKENIZERS[0]])
        for free in (1.0, 0.6, 0.3):
            cells = (
                passage_trials(key, corpus("English"), free, trials, log10_p) for log10_p in (-10, -11, -12)
            )
            row = "".join(f"   1e-{n}: {found:.3f} {iou:.2f}" for n, (found, iou) in enumerate(cells, 10))
            print(f"{scheme:8} {free:.0%} of steps marked{row}", flush=True)
    print(f"\nRealised over declared alarms at 1e-2, 1e-3 and 1e-4, over {fresh_keys} pairs of keys")
    for model, tokenizer in tokenizers.items():
        for name in CORPORA:
            levels = false_alarms(tokenizer, name, texts, fresh_keys).levels[1:]
            cells = (
                f"{at.fresh.realised / at.declared:5.2f}{'!' if at.fresh.low > at.declared else ' '}"
                for at in levels
            )
            worst = levels[0].worst_fresh / levels[0].declared
            print(f"{model:36} {name:12} {' '.join(cells)}  worst pair at 1e-2: {worst:.1f}", flush=True)
    print("! would mark a rate whose 95% interval lies above the declared one.")


if __name__ == "__main__":
    typer.run(main)
