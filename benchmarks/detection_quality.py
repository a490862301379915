"""How well passages are found, and how often human text raises an alarm.

python -m benchmarks.detection_quality
"""

import torch
import typer
from tokenizers import Tokenizer

from benchmarks.texts import CORPORA, corpus
from benchmarks.trials import HUMAN_TOKENS, TOKENIZERS, false_alarms, passage_trials
from dipmark_vllm.detect.calibration import Calibration
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.models import open_model
from dipmark_vllm.scheme import Watermark


def show(title: str, calibration: Calibration) -> None:
    levels = calibration.levels[1:]
    cells = (
        f"{at.fresh.realised / at.declared:5.2f}{'!' if at.fresh.low > at.declared else ' '}" for at in levels
    )
    worst = levels[0].worst_fresh / levels[0].declared
    print(f"{title} {' '.join(cells)}  worst pair at 1e-2: {worst:.1f}", flush=True)


def with_models(tokenizer: Tokenizer, texts: int, fresh_keys: int) -> None:
    """The model knows English and code, and is the wrong one for the other languages."""
    print(f"\nThe same with a model, over {fresh_keys} pairs of keys")
    model = open_model(TOKENIZERS[0])
    for name in CORPORA:
        show(f"{'trained':36} {name:12}", false_alarms(tokenizer, name, texts, fresh_keys, model))
    torch.manual_seed(0)
    for weights in model.network.parameters():
        if weights.ndim > 1:
            torch.nn.init.normal_(weights, std=0.1)
    for name in ("English", "code"):
        show(f"{'random weights':36} {name:12}", false_alarms(tokenizer, name, texts, fresh_keys, model))


def main(
    trials: int = 400, texts: int = 400, fresh_keys: int = 100, model_texts: int = 50, model_keys: int = 1000
) -> None:
    tokenizers = {name: load_tokenizer(name) for name in TOKENIZERS}
    print(f"A passage in {HUMAN_TOKENS:,} human tokens: share found")
    for scheme in ("layered", "paper"):
        key = DetectorKey(scheme, Watermark(bytes(16), scheme), tokenizers[TOKENIZERS[0]])
        for free in (1.0, 0.6, 0.3):
            cells = (
                passage_trials(key, corpus("English"), free, trials, log10_p) for log10_p in (-10, -11, -12)
            )
            row = "".join(f"   1e-{n}: {found:.3f}" for n, found in enumerate(cells, 10))
            print(f"{scheme:8} {free:.0%} of steps marked{row}", flush=True)
    print(f"\nRealised over declared alarms at 1e-2, 1e-3 and 1e-4, over {fresh_keys} pairs of keys")
    for model, tokenizer in tokenizers.items():
        for name in CORPORA:
            show(f"{model:36} {name:12}", false_alarms(tokenizer, name, texts, fresh_keys))
    with_models(tokenizers[TOKENIZERS[0]], model_texts, model_keys)
    print("! would mark a rate whose 95% interval lies above the declared one.")


if __name__ == "__main__":
    typer.run(main)
