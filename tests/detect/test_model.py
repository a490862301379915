"""Detection with a language model's help."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.detect import Document, model_weights, scoring
from dipmark_vllm.detect.calibration import calibrate
from dipmark_vllm.detect.weighted_tail import log_weighted_tails
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.models.base import RIVALS, LanguageModel, ModelError, Predictions
from dipmark_vllm.scheme import Watermark
from tests.samples import HUMAN, MARKED, parsed
from tests.support import MODEL, SECRET, write_config
from tests.texts import false_alarms

CHANCES = np.array([0.5, 0.3, 0.1, 0.06, 0.04])
FORCED = np.array([1 - 4e-6, *[1e-6] * 4])


class Chain(LanguageModel):
    """Its next token depends on the last two. Three steps in four are all but forced."""

    name, context_length = "chain", 300

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.pieces = []

    def encode(self, text, special_tokens=False):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode_chat(self, prompt):
        return None

    @staticmethod
    def step(before):
        state = hash(tuple(before[-2:])) % 40_009
        return 1000 + (state + 977 * np.arange(RIVALS)) % 40_000, FORCED if state % 4 else CHANCES

    def predict(self, pieces):
        self.pieces += pieces
        return [self.predict_one(piece.ids, piece.wanted) for piece in pieces]

    def predict_one(self, ids, wanted):
        predictions = Predictions.certain(wanted)
        for row, place in enumerate(range(len(ids) - wanted, len(ids))):
            tokens, chances = self.step(ids[max(place - 2, 0) : place])
            predictions.rivals[row], predictions.rival_logprobs[row] = tokens, np.log(chances)
            predictions.logprobs[row] = np.log(chances[tokens == ids[place]].sum() + 1e-7)
        return predictions


def written(watermark, length, seed=0):
    """Token ids that `Chain` writes, under the mark or without one."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1000, 40_000, 3).tolist()
    while len(ids) < length:
        tokens, chances = Chain.step(ids)
        ids.append(
            int(rng.choice(tokens, p=watermark.reweight(ids[-3:], tokens, chances) if watermark else chances))
        )
    return ids


@pytest.fixture
def chain(detector):
    return Chain(detector.keys[0].tokenizer)


def helped(detector, model):
    return replace(detector, keys=tuple(replace(key, model=model) for key in detector.keys))


@given(
    st.lists(st.tuples(st.integers(-24, 24), st.integers(1, 200)), min_size=1, max_size=5),
    st.sampled_from([0.5, 0.3]),
    st.floats(0, 1),
)
def test_the_tail_is_that_of_the_exact_distribution(groups, chance, share):
    exact, lowest = np.ones(1), 0
    for weight, bits in groups:
        spread = np.zeros(abs(weight) * bits + 1)
        np.add.at(spread, abs(weight) * np.arange(bits + 1), binom.pmf(np.arange(bits + 1), bits, chance))
        exact = np.convolve(exact, spread if weight > 0 else spread[::-1])
        lowest += min(weight, 0) * bits
    place = int(share * (len(exact) - 1))
    if (tail := exact[place:].sum()) > 1e-280:
        weights, bits = np.array(groups).T
        totals = np.array([lowest + place, 0])  # a second sum shares the work, and must not disturb it
        found, _ = log_weighted_tails(weights, np.array([bits, bits[::-1]]), chance, totals)
        assert math.log(tail) - 1e-6 <= found <= math.log(tail) + 1e-3


@pytest.mark.parametrize("scheme", ["layered", "paper"])
def test_a_model_finds_more_than_the_count(tmp_path, chain, scheme):
    config = write_config(tmp_path / "c.toml", {"main": {"scheme": scheme}})
    ids = written(Watermark(bytes.fromhex(SECRET), scheme), 190 if scheme == "layered" else 3000)
    by_count, by_model = (Detector.from_config(config, model=model).detect(ids) for model in (False, chain))
    assert (by_model.verdict, by_model.method, by_model.model) == ("watermarked", "model", "chain")
    assert by_model.log10_p < 2 * by_count.log10_p


def test_a_poor_model_costs_a_strong_mark_a_factor_of_ten(detector, chain):
    chain.predict_one = lambda ids, wanted: Predictions(
        np.zeros(wanted, np.float32),
        np.array(ids[-wanted:], np.uint32)[:, None] + np.arange(RIVALS, dtype=np.uint32),
        np.tile(np.log(FORCED, dtype=np.float32), (wanted, 1)),
    )  # it takes every token to have been forced
    alone, beside = detector.detect(MARKED), helped(detector, chain).detect(MARKED)
    assert (beside.method, beside.model) == ("count", "chain")
    by_count = binom.logsf(alone.green - 1, alone.trials, 0.5) / math.log(10)
    assert beside.log10_p == pytest.approx(by_count + 1, abs=0.1) and beside.passages


def too_many(calibration):
    return [level for level in calibration.levels if level.fresh.low > level.declared]


@pytest.mark.slow
def test_false_alarms_hold_and_a_token_counted_among_its_own_rivals_is_caught(detector, chain, monkeypatch):
    texts = [written(None, 100, seed) for seed in range(50)]
    assert not too_many(calibrate(helped(detector, chain), texts, fresh_keys=100))

    weighted_candidates = model_weights.weighted_candidates

    def counted_again(*arguments):
        tokens, weights = weighted_candidates(*arguments)
        return np.column_stack([tokens, tokens[:, 0]]), np.column_stack([weights, weights[:, 0]])

    monkeypatch.setattr(model_weights, "weighted_candidates", counted_again)
    assert too_many(calibrate(helped(detector, chain), texts, fresh_keys=100))


def test_a_passage_is_found_where_it_is(detector, chain):
    watermark = detector.keys[0].watermark
    ids = written(None, 1000, 1) + written(watermark, 200) + written(None, 1000, 2)
    result = helped(detector, chain).detect(ids, "tokens")
    (passage,) = result.passages
    assert result.method == "model" and abs(passage.start - 1000) + abs(passage.end - 1200) < 100
    assert 0.6 < np.mean([share == 0.5 for _, _, share in result.tokens]) < 0.9  # forced tokens say nothing


def test_style_finds_marked_sentences_that_are_scattered_among_a_persons(detector, chain, monkeypatch):
    rng, with_model = np.random.default_rng(0), helped(detector, chain)
    ids = []
    for seed in range(32):
        is_marked = seed % 4 == 0
        person = written(None, 3, seed)
        while len(person) < 32:
            tokens, chances = Chain.step(person)
            person.append(int(tokens[0 if chances is FORCED else rng.integers(3, RIVALS)]))
        ids += written(detector.keys[0].watermark, 32, seed) if is_marked else person
        (ids[-1],) = chain.encode("\n")

    result = with_model.detect(ids)
    assert result.verdict == "watermarked" and result.passages
    shown = np.concatenate([np.arange(passage.start, passage.end) for passage in result.passages])
    assert len(shown) > 128 and np.mean(shown % 128 < 32) > 0.85  # a quarter of the text is marked
    monkeypatch.setattr(scoring, "STYLE_SHARE", 1e-30)
    assert with_model.detect(ids).log10_p > result.log10_p + 2


def test_a_long_text_is_read_once_in_pieces_however_many_keys_there_are(tmp_path, chain):
    keys = {f"k{number}": {"secret": f"{number:032x}", "window": 1 + number % 3} for number in range(6)}
    ids = written(None, 3000)
    Detector.from_config(write_config(tmp_path / "c.toml", keys), model=chain).detect(ids)
    assert max(len(piece.ids) for piece in chain.pieces) < chain.context_length
    assert [token for piece in chain.pieces for token in piece.ids[-piece.wanted :]] == ids[1:]
    assert sum(len(piece.ids) for piece in chain.pieces) < 1.1 * len(ids)


def test_a_prompt_comes_before_the_text_and_is_not_scored(detector, chain):
    with_model = helped(detector, chain)
    asked = with_model.detect(Document(MARKED, "Why?"))
    assert chain.tokenizer.decode(chain.pieces[0].ids).startswith(f"Why?\n\n{MARKED[:50]}")
    assert asked.scored_tokens == with_model.detect(MARKED).scored_tokens


@pytest.mark.parametrize("fault", ["error", "NaN"])
def test_a_model_that_fails_gives_an_error_for_that_text_alone(detector, chain, fault):
    predict_one = chain.predict_one

    def failing_on_long_texts(ids, wanted):
        predictions = predict_one(ids, wanted)
        if len(ids) < 50:
            return predictions
        predictions.logprobs[-1] = np.nan
        return predictions if fault == "NaN" else ModelError("an error")

    chain.predict_one = failing_on_long_texts
    failed, short = helped(detector, chain).detect_many([MARKED, "A few words."])
    assert (failed.verdict, short.verdict) == ("error", "too_short") and fault in failed.error


@pytest.mark.slow
def test_a_model_must_fit_a_key_and_the_others_use_the_count(tmp_path, chain, config):
    keys = {"main": {}, "other": {"tokenizer": "openai-community/gpt2", "secret": "5" * 32}}
    mixed = Detector.from_config(write_config(tmp_path / "c.toml", keys), model=chain)
    assert mixed.detect(MARKED).count_only_keys == ["other"]
    with pytest.raises(DipmarkError, match="another tokenizer than every key"):
        Detector.from_config(config, model=Chain(load_tokenizer("openai-community/gpt2")))


def test_a_config_cannot_send_text_to_a_url(tmp_path):
    config = write_config(tmp_path / "c.toml", {"main": {"detector_model": "http://127.0.0.1:1"}})
    with pytest.raises(DipmarkError, match="never sends text anywhere"):
        Detector.from_config(config)


@pytest.mark.slow
def test_a_keys_own_model_is_the_default_of_the_command(tmp_path, run):
    config = write_config(tmp_path / "c.toml", {"main": {"detector_model": MODEL}})
    files = [tmp_path / "marked.txt", tmp_path / "human.txt"]
    for file, text in zip(files, (MARKED, HUMAN[:1500]), strict=True):
        file.write_text(text)
    marked, human = parsed(run("detect", "--json", "--config", config, *files)[1])
    by_count, _ = parsed(run("detect", "--json", "--no-model", "--config", config, *files)[1])
    assert (marked["method"], marked["model"], human["verdict"]) == ("model", MODEL, "not_detected")
    assert marked["log10_p"] < 1.3 * by_count["log10_p"] and "model" not in by_count


@pytest.mark.slow
def test_false_alarms_hold_with_a_real_model_on_a_language_that_it_lacks(detector):
    from dipmark_vllm.models import open_model

    assert not too_many(false_alarms(detector.keys[0].tokenizer, "Polish", 8, 150, open_model(MODEL)))


def test_a_rival_that_is_listed_twice_is_an_error(detector, chain):
    chain.step = lambda before: (np.array([7, 8, 9, 10, 7]), CHANCES)
    (result,) = helped(detector, chain).detect_many([MARKED])
    assert "one token twice" in result.error


def test_the_first_tokens_of_a_sentence_that_seems_moved_get_no_weight_by_style(detector, chain):
    first, second = written(None, 40, 1), written(None, 40, 2)
    ids = [*first, *chain.encode("\n"), *second]
    scoring = next(helped(detector, chain).batch([ids]).comparisons()).scoring
    trust = dict(zip(scoring.positions.places.tolist(), scoring.style.trust(scoring.positions), strict=True))
    assert max(trust[place] for place in range(41, 45)) < 0.01 < 0.9 < trust[45]
