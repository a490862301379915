import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from benchmarks.texts import CORPORA
from benchmarks.trials import TOKENIZERS
from dipmark_vllm.detect.calibration import calibrate
from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from tests.samples import HUMAN, simulated
from tests.texts import false_alarms

tokenizer_of = cache(load_tokenizer)


def too_many(calibration):
    return [level for level in calibration.levels[1:] if level.fresh.low > level.declared]


@pytest.mark.slow
@pytest.mark.parametrize("name", CORPORA)
@pytest.mark.parametrize("model", TOKENIZERS)
def test_false_alarms_pooled_over_keys(model, name):
    assert not too_many(false_alarms(tokenizer_of(model), name, texts=100, fresh_keys=30))


@pytest.mark.slow
def test_the_control_that_scores_repeated_texture_keys_is_caught(monkeypatch):
    monkeypatch.setattr(Positions, "_repeats", lambda *_: ())
    assert too_many(false_alarms(tokenizer_of(TOKENIZERS[0]), "boilerplate", texts=100, fresh_keys=30))


@pytest.mark.slow
def test_a_key_that_favours_a_stock_phrase_gets_a_stricter_threshold(detector):
    phrase = simulated(detector.keys[0], 12, free=1)
    rng = np.random.default_rng(0)
    seen, unseen = ([phrase + row for row in rng.integers(0, 40_000, (3000, 40)).tolist()] for _ in range(2))
    result = calibrate(detector, seen, rate=0.01, fresh_keys=2)
    own = result.levels[1].own
    assert own.low > 0.02 and result.enough_texts
    assert (own.low, own.high) == pytest.approx(tuple(binomtest(own.alarms, 3000).proportion_ci()))
    strict = replace(detector, threshold=result.recommended_threshold)
    before, after = (
        sum(r.verdict == "watermarked" for r in strict.detect_many(texts)) for texts in (seen, unseen)
    )
    assert binom.cdf(before, 3000, 0.01) <= 0.05 and 0 < after <= 30
    small = calibrate(detector, seen, rate=1e-5, fresh_keys=2)
    assert not small.enough_texts and small.recommended_threshold < 1e-5 / 3


@pytest.mark.slow
def test_the_command(run, tmp_path):
    (tmp_path / "human.txt").write_text(HUMAN)
    arguments = ["calibrate", tmp_path / "human.txt", "--split", 1000, "--fresh-keys", 5]
    status, out, _ = run(*arguments, "--plot", tmp_path / "plot.png")
    assert status == 0 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "too small" in out and "29,956" in out and "threshold = 0.0001" in out
    status, out, err = run(*arguments, tmp_path / "missing.txt", "--json")
    assert (status, json.loads(out)["texts"]) == (2, 10) and "missing.txt" in err
