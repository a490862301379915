import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.texts import marked_ids, word_tokens
from benchmarks.trials import passage_trials
from dipmark_vllm.detect import Detector, Document, Exclusion, Pool, evidence, locating, sentences, windows
from dipmark_vllm.detect.locating import marked_sentences
from tests.samples import HUMAN, MARKED, PARTS, simulated


def noise(tokens, seed=0):
    return np.random.default_rng(seed).integers(0, 40_000, tokens).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("free", [1.0, 0.6, 0.3])
def test_a_passage_that_the_weights_do_not_fit_is_found_from_1e_11(detector, english, free):
    assert passage_trials(detector.keys[0], english, free, trials=300, log10_p=-11) >= 0.95


def test_offsets_are_into_the_text_as_given(detector):
    before = "\ufeff\r\n" + HUMAN[:5000].replace("e", "e\u0301\u200b").replace(". ", ".\r\n") + "\r\n\r\n"
    pasted = MARKED.replace("\n", "\r\n")
    (passage,) = detector.detect(f"{before}{pasted}\r\n\r\n{HUMAN[5000:]}").passages
    assert abs(passage.start - len(before)) < 150
    assert abs(passage.end - len(before) - len(pasted)) < 150


def test_human_text_between_passages_is_not_highlighted(detector):
    text, true = [], []
    for seed, (gap, length) in enumerate([(0, 200), (120, 300), (3000, 150), (900, 600)]):
        text += noise(gap, seed)
        true.append((len(text), len(text) + length))
        text += simulated(detector.keys[0], length, free=0.8, seed=seed)
    found = [(passage.start, passage.end) for passage in detector.detect(text).passages]
    assert np.shape(found) == np.shape(true)
    assert np.abs(np.subtract(found, true)).max() < 30


def test_many_passages_do_not_pass_for_one_weak_one(detector):
    key = detector.keys[0]
    replies = marked_ids(key.watermark, word_tokens(key.tokenizer), (40, 200))
    text = np.hstack([np.reshape(noise(40 * 500), (40, 500)), replies]).ravel()
    highlighted = np.zeros(len(text), bool)
    for passage in detector.detect(text).passages:
        highlighted[passage.start : passage.end] = True
    human, marked = np.hsplit(highlighted.reshape(40, 700), [500])
    assert human.mean() < 0.05 and marked.mean() > 0.9


def test_a_text_marked_as_a_whole_loses_next_to_nothing(detector):
    text = simulated(detector.keys[0], 800, free=0.2)
    searched, whole = detector.detect(text), replace(detector, passage_search=False).detect(text)
    assert searched.log10_p - whole.log10_p < 0.13
    assert sum(passage.end - passage.start for passage in searched.passages) > 400


@pytest.mark.parametrize("lengths", [[200, 257, 399], [1000, 1999, 1024]])
def test_the_search_tries_every_window_of_its_family_and_no_other(lengths):
    rng = np.random.default_rng(0)
    sums = rng.normal(size=(3, max(lengths) + 1)).cumsum(1)
    found = windows.best_windows(sums[:, ::4], np.arange(0.0, sums.shape[1], 4)[None], np.array(lengths))
    shapes = [(4, steps) for steps in (5, 6, 7)] + [
        (4 << level, steps) for level in range(9) for steps in range(8, 16)
    ]
    for row, length in enumerate(lengths):
        family = [
            (start, start + step * steps)
            for step, steps in shapes
            for start in range(0, length - step * steps + 1, step)
        ]
        z_scores = [(sums[row, end] - sums[row, start]) / (end - start) ** 0.5 for start, end in family]
        assert (found.starts[row], found.ends[row]) == family[np.argmax(z_scores)]
        assert found.tried[row] == len(family)


def highlighted(name):
    text = (PARTS / name).read_text("utf-8")
    result = Detector.from_config(PARTS / "two-keys.toml").detect(text)
    assert result.verdict == "watermarked"
    return result, text, sum(passage.end - passage.start for passage in result.passages) / len(text)


def test_a_strong_passage_does_not_hide_the_weaker_ones_of_a_wholly_marked_text():
    result, text, share = highlighted("wholly-marked.txt")
    assert share > 0.3 and result.passages[0].start < 100 and result.passages[-1].end > len(text) - 100


def test_only_the_marked_sentences_of_an_interleaved_text_are_highlighted():
    result, text, share = highlighted("interleaved.txt")
    marked = re.split(r"(?<=[.!]) ", text)[::2]
    assert share > 0.25 and all(text[passage.start : passage.end] in marked for passage in result.passages)


def test_each_key_that_passes_gets_its_own_passages():
    result, _, share = highlighted("two-keys.txt")
    assert {result.key_id, *(other.key_id for other in result.other_keys)} == {"k", "spring"}
    first, *_, last = result.passages
    assert first.key_id != last.key_id and 0.6 < share <= 1


def test_a_passage_is_whole_sentences_and_names_its_strongest(detector):
    text = f"{HUMAN[1000:1900].rpartition('. ')[0]}. {MARKED}"
    (passage,) = detector.detect(text).passages
    assert passage.start >= len(text) - len(MARKED) and text[passage.start - 2] in ".!?\n"
    start, end = passage.strongest
    assert passage.start <= start < end <= passage.end and text[end - 1] in ".!?" and passage.z_score > 2


def test_a_passage_stays_within_its_member_and_outside_excluded_text(detector):
    middle = MARKED.index(". ", len(MARKED) // 2) + 2
    pooled = detector.detect(Pool([HUMAN[:600], MARKED[:middle], MARKED[middle:]]))
    assert [passage.member for passage in pooled.passages] == [1, 2]

    sheet = "Write about a place that you know well and say why it matters"
    text = f"{MARKED[:middle]}{sheet}\n{MARKED[middle:]}"
    passages = detector.detect(Document(text, excluded=Exclusion(sheet))).passages
    assert len(passages) == 2 and not any("matters" in text[each.start : each.end] for each in passages)


def test_style_vetoes_a_sentence_and_never_picks_one():
    tokens = np.full(12, 25)
    z_scores = np.array([-1.0, 0, 0, -1, 4, 4, 1, 4, 4, -1, 0, -1])
    by_key = marked_sentences(5 * z_scores, tokens.astype(float), tokens, np.zeros(12))
    style = np.where(np.arange(12) == 6, -15.0, 15.0)
    with_style = marked_sentences(5 * z_scores, tokens.astype(float), tokens, style)
    assert np.flatnonzero(with_style).tolist() == [4, 5, 7, 8] and by_key[[4, 5, 7, 8]].all()


@pytest.mark.slow
def test_the_search_has_one_valid_p_value(detector, monkeypatch):
    texts = np.random.default_rng(0).integers(0, 40_000, (3000, 600), np.uint32)

    def alarm_rate():
        count = evidence.count_evidence(detector.keys[0].watermark, texts).statistic
        found = evidence.Evidence(count, detector.keys[0].watermark, window_share=0.25)
        return np.mean(found.log_p <= np.log(0.01))

    assert 0.003 < alarm_rate() < 0.0135
    ones = np.ones(len(texts))
    monkeypatch.setattr(
        evidence, "best_windows", lambda *given: windows.best_windows(*given)._replace(tried=ones)
    )
    assert alarm_rate() > 0.1  # the control, which does not pay for its windows


def test_a_long_text_is_located_in_stretches_and_by_few_guesses_without_a_trace(monkeypatch):
    rng = np.random.default_rng(0)
    z_scores = rng.normal(size=700) + np.repeat(rng.choice([0, 0.5, 2], 35), 20)
    given = z_scores, rng.uniform(0, 30, 700), rng.normal(size=700)
    monkeypatch.setattr(sentences, "_STRETCH", 700)
    whole = locating._chances(*given)
    monkeypatch.setattr(sentences, "_STRETCH", 16)
    monkeypatch.setattr(locating, "_CHANCES_AT_A_TIME", 5 * 700)
    for found, expected in zip(locating._chances(*given), whole, strict=True):
        assert found == pytest.approx(expected, rel=1e-9)


def test_the_windows_of_a_short_text_are_those_of_a_batch():
    sums = np.random.default_rng(0).normal(size=(20, 90)).cumsum(axis=1)
    variances, lengths = np.tile(np.arange(90.0), (20, 1)), np.arange(200, 360, 8)
    together = np.transpose(windows.best_windows(sums, variances, lengths))
    for row, expected in enumerate(together):
        alone = windows.best_windows(sums[[row]], variances[[row]], lengths[[row]])
        assert np.ravel(alone).tolist() == expected.tolist()
