import json
import math
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.detect import Document, Pool, positions
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.evidence import count_evidence
from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.texts import MAX_LENGTH
from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.scheme import Watermark, keyed_values, scored_positions, texture_keys
from tests.samples import FROZEN, HUMAN, MARKED, REPLIES, parsed, simulated
from tests.support import DATA, MODEL, SECRET, write_config

GPT2 = "openai-community/gpt2"
SAVED_TOKENIZER = "SmolLM2-135M-Instruct-c584b4bc7b19.json"  # as the frozen config names it


def test_format_1_is_still_detected(tmp_path):
    """The config and the replies are frozen: if this fails, text marked in the past is lost."""
    config = shutil.copy(FROZEN / "key.toml", tmp_path)
    (tmp_path / "tokenizers").mkdir()
    load_tokenizer(MODEL).save(str(tmp_path / "tokenizers" / SAVED_TOKENIZER))
    detector = Detector.from_config(config)
    for reply in REPLIES:
        result = detector.detect(reply["text"])
        assert (result.verdict, result.key_id) == ("watermarked", "frozen")
        assert [result.scored_tokens, result.green, result.trials] == reply["counts"]
    assert detector.detect(HUMAN).verdict == "not_detected"


def test_the_counts_and_p_values_are_the_formats():
    vectors, tokenizer = json.loads((DATA / "format_vectors.json").read_text()), load_tokenizer(GPT2)
    for case in vectors["detections"]:
        fields = {name: case[name] for name in ("scheme", "window", "layers", "gamma") if name in case}
        key = DetectorKey("key", Watermark(bytes.fromhex(vectors["secret"]), **fields), tokenizer)
        result = Detector((key,)).detect(case["token_ids"])
        for name in ("scored_tokens", "green", "trials"):
            assert getattr(result, name) == case[name]
        (log_p,) = count_evidence(key.watermark, [np.array(case["token_ids"])]).log_p
        assert math.exp(log_p) == pytest.approx(case["p_value"])
        assert result.log10_p <= log_p / math.log(10) + 1 + 1e-9  # the count keeps a tenth of the threshold


def test_detection_imports_neither_torch_nor_vllm_and_makes_no_network_call(config):
    script = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
from dipmark_vllm.cli.main import main
try:
    main()
finally:
    assert not {"torch", "vllm", "triton", "transformers", "fastapi", "starlette"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, "detect", "--json", "--config", config]
    done = subprocess.run(command, input=MARKED, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert parsed(done.stdout)[0]["verdict"] == "watermarked"


@pytest.mark.slow
def test_a_wrong_tokenizer_stops_the_detector(tmp_path):
    (tmp_path / "tokenizers").mkdir()
    config, saved = shutil.copy(FROZEN / "key.toml", tmp_path), str(tmp_path / "tokenizers" / SAVED_TOKENIZER)
    load_tokenizer(MODEL).save(saved)
    Detector.from_config(config)  # the match is now remembered, and must not vouch for the next file
    load_tokenizer(GPT2).save(saved)
    with pytest.raises(TokenizerError, match="not the one that key frozen was made for"):
        Detector.from_config(config)


def test_several_keys_are_paid_for_and_the_verdict_names_its_own(tmp_path):
    old = {"secret": "ab" * 16, "tokenizer": GPT2, "window": 5, "retired": True}
    both = Detector.from_config(write_config(tmp_path / "c.toml", {"new": {}, "old": old}))
    for key in both.keys:
        text = key.tokenizer.decode(simulated(key, 120))
        result, alone = both.detect(text), Detector((key,)).detect(text)
        assert (result.verdict, result.key_id, result.key_retired) == ("watermarked", key.id, key.id == "old")
        assert result.log10_p == pytest.approx(alone.log10_p + math.log10(2))


def test_the_threshold_comes_from_the_config(tmp_path):
    strict = Detector.from_config(write_config(tmp_path / "c.toml", threshold=1e-200))
    assert strict.detect(MARKED).verdict == "not_detected"
    with pytest.raises(DipmarkError, match="threshold"):
        replace(strict, threshold=math.nan)


def test_a_short_text_is_too_short_only_if_undetected(detector):
    assert [detector.detect(text).verdict for text in ("", [], HUMAN[:100])] == ["too_short"] * 3
    assert detector.detect(simulated(detector.keys[0], 40, free=1)).verdict == "watermarked"


@pytest.mark.parametrize(
    "bad", [[1, -1], [49152], [2**70], [1.0], [True], ["1"], [[1]], [None], None, b"text"]
)
def test_a_bad_record_spares_its_batch(detector, bad):
    first, failed, last = detector.detect_many([MARKED, bad, HUMAN])
    assert (first, last) == (detector.detect(MARKED), detector.detect(HUMAN))
    assert (failed.verdict, list(failed.to_dict())) == ("error", ["error"])
    with pytest.raises(DipmarkError, match="token"):
        detector.detect(bad)


def test_a_text_past_the_limit_is_refused(detector):
    with pytest.raises(DipmarkError, match="20,000,000"):
        detector.detect("a" * (MAX_LENGTH + 1))


@given(st.lists(st.lists(st.integers(0, 3), max_size=30), min_size=1, max_size=6), st.integers(1, 8))
def test_texts_scored_end_to_end_keep_their_own_histories(texts, window):
    starts = np.cumsum([0, *map(len, texts)])[:-1]
    expected = []
    for start, text in zip(starts, texts, strict=True):
        first = {tuple(text[at - window : at]): at for at in reversed(range(window, len(text)))}
        expected += sorted(start + at for at in first.values())
    ids = np.array([token for text in texts for token in text], np.uint32)
    assert Positions(ids, window, np.append(starts, len(ids))).places.tolist() == expected


@pytest.mark.slow
@given(st.text())
def test_any_text_gets_a_verdict_and_offsets_inside_it(detector, noise):
    text = f"{noise}\ud83d{MARKED}{noise}"
    result = detector.detect(text, "tokens")
    edges = [edge for start, end, _ in result.tokens for edge in (start, end)]
    assert result.verdict == "watermarked"
    assert edges == sorted(edges) and 0 <= edges[0] <= edges[-1] <= len(text)


def test_a_batch_streams(detector):
    endless = ([n % 40_000, 1, 2, 3] for n in count())
    assert len(list(islice(detector.detect_many(endless), 3000))) == 3000


def test_a_long_text_is_tokenised_in_pieces_without_a_trace(detector):
    text = HUMAN * 8 + MARKED + " " + HUMAN
    ids = detector.keys[0].tokenizer.encode(text, add_special_tokens=False).ids
    result = detector.detect(text)
    assert result.green == detector.detect(ids).green
    assert abs(result.passages[0].start - len(HUMAN) * 8) < 150


def test_a_tokenizers_own_truncation_padding_and_special_tokens_never_apply(detector, tmp_path):
    from tokenizers.processors import TemplateProcessing

    meddling = load_tokenizer(MODEL)
    meddling.enable_truncation(16)
    meddling.enable_padding(length=4000)
    meddling.post_processor = TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 1)])
    meddling.save(str(tmp_path / "tokenizer.json"))
    other = Detector.from_config(write_config(tmp_path / "c.toml", {"main": {"tokenizer": "tokenizer.json"}}))
    assert other.detect(MARKED) == detector.detect(MARKED)


def test_it_pickles_and_its_repr_hides_the_secret(detector):
    assert pickle.loads(pickle.dumps(detector)).detect(MARKED) == detector.detect(MARKED)
    assert SECRET not in repr(detector) and repr(bytes.fromhex(SECRET)) not in repr(detector)


def test_the_papers_statistics(detector):
    key = replace(detector.keys[0], watermark=Watermark(bytes(16), "paper", gamma=0.4))
    ids = np.array(simulated(key, 150))
    result = Detector((key,)).detect(ids)
    n, share = result.scored_tokens, result.green / result.scored_tokens
    divergence = share * math.log(share / 0.6) + (1 - share) * math.log((1 - share) / 0.4)
    assert result.paper.phi == pytest.approx(share - 0.6)
    assert (
        binom.sf(result.green - 1, n, 0.6) < result.paper.kl_bound == pytest.approx(math.exp(-n * divergence))
    )
    places = keyed_values(bytes(16), texture_keys(ids, 3), ids[3:]) / 2**64
    tails = {g / 10: binom.sf((places >= g / 10).sum() - 1, n, 1 - g / 10) for g in range(1, 10)}
    assert result.paper.best_gamma == min(tails, key=tails.get)
    assert result.paper.best_gamma_log10_p == pytest.approx(math.log10(9 * min(tails.values())))


@pytest.mark.parametrize("window", [1, 3])
def test_bulk_positions_are_the_formats_even_where_hashes_collide(window, monkeypatch):
    monkeypatch.setattr(positions, "_CHUNK", 257)
    monkeypatch.setattr(positions, "_ODD", np.uint64(1 << 61 | 1))  # a hash with a few values only
    ids = np.random.default_rng(window).integers(0, 12, 3000, np.uint32)
    assert (
        Positions(ids, window, np.array([0, 3000])).places.tolist() == scored_positions(ids, window).tolist()
    )


def test_a_pool_scores_a_shared_texture_key_once_and_none_across_its_members(detector):
    once, alone = detector.detect(Pool([MARKED, MARKED, Document(MARKED)])), detector.detect(MARKED)
    assert (once.green, once.trials) == (alone.green, alone.trials)
    assert detector.detect(Pool([[1, 2, 3], [4, 5, 6, 7]])).scored_tokens == 1


def test_a_pool_does_not_take_each_members_best_key(tmp_path):
    detector = Detector.from_config(write_config(tmp_path / "c.toml", {"a": {}, "b": {"secret": "ab" * 16}}))
    members = [simulated(key, 40, free=1, seed=seed) for seed, key in enumerate(detector.keys)]
    pooled = detector.detect(Pool(members))
    (key,) = (key for key in detector.keys if key.id == pooled.key_id)
    assert pooled.green == sum(Detector((key,)).detect(member).green for member in members)
    assert pooled.green < sum(detector.detect(member).green for member in members)


def test_a_pools_offsets_count_in_its_content(detector):
    pool = Pool([HUMAN[:2000], "\ufeff" + MARKED, HUMAN[4000:7000]])
    (passage,) = detector.detect(pool).passages
    assert MARKED[150:-150] in pool.content[passage.start : passage.end]
    assert passage.end - passage.start < len(MARKED) + 300


def test_naming_a_key_pays_for_that_key_alone(tmp_path):
    others = {f"k{number}": {"secret": f"{number:032x}"} for number in range(9)}
    config = write_config(tmp_path / "c.toml", {**others, "main": {}})
    narrowed, wide = (Detector.from_config(config, key_ids=ids).detect(MARKED) for ids in (["main"], []))
    assert narrowed.log10_p == pytest.approx(wide.log10_p - 1)
    with pytest.raises(DipmarkError, match="no key 'gone'"):
        Detector.from_config(config, key_ids=["gone"])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_keys(detector):
    ids = np.random.default_rng(0).integers(0, 40_000, 100_000)

    def peak(key_count):
        key = detector.keys[0]
        keys = [replace(key, id=str(n), watermark=Watermark(bytes([n] * 16))) for n in range(key_count)]
        tracemalloc.start()
        Detector(tuple(keys)).detect(ids)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(36) < 1.3 * peak(1)
