"""The weights that need no model, and the sentences that style and passages go by."""

from itertools import pairwise, product

import numpy as np
import pytest

from dipmark_vllm.detect import scoring, text_weights
from dipmark_vllm.detect.calibration import calibrate
from dipmark_vllm.detect.sentences import chain
from dipmark_vllm.detect.statistic import Weighted
from dipmark_vllm.detect.token_kinds import Kind, kinds_of
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from tests.samples import HUMAN, MARKED, PARTS


def sentences_of(detector, text):
    tokens = next(detector.batch([text]).comparisons()).scoring.tokens
    return [text[start:end] for start, end in pairwise(tokens.offsets(0, tokens.sentence_edges(0)))]


def test_sentences_end_at_stops_and_lines_but_not_after_titles_or_a_lists_number(detector):
    expected = [
        'Mr. Li paid $3.50 in the U.S. for "tea."',
        " Why?\n\n",
        "12. Boil it.",
        " then wait\n",
        "Done",
    ]
    assert sentences_of(detector, "".join(expected)) == expected


def test_an_endless_sentence_goes_in_blocks(detector):
    assert len(sentences_of(detector, "and so on " * 100)) == 9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/xlm-roberta-base"])
def test_kinds_hold_for_other_tokenizers(name):
    tokenizer = load_tokenizer(name)
    ids = np.array([*tokenizer.encode("so the house, London.", add_special_tokens=False).ids[1:], 10**6])
    expected = [Kind.SHORT_WORD, Kind.WORD, Kind.COMMA, Kind.CAPITALISED_WORD, Kind.STOP, Kind.UNCASED]
    assert kinds_of(tokenizer, ids.astype(np.uint32)).tolist() == expected


def test_the_chain_agrees_with_trying_every_path():
    log_ratios, enter, leave = np.random.default_rng(0).normal(0, 2, 6), 0.1, 0.3
    moves = np.array([[1 - enter, enter], [leave, 1 - leave]])
    paths = np.array(list(product([0, 1], repeat=6)))
    priors = (
        np.array([leave, enter])[paths[:, 0]] / (enter + leave) * moves[paths[:, :-1], paths[:, 1:]].prod(1)
    )
    joint = priors * np.exp(paths @ log_ratios)
    chances, log_likelihood = chain(log_ratios[:, None], enter, leave)
    assert chances[:, 0] == pytest.approx(joint @ paths / joint.sum())
    assert log_likelihood[0] == pytest.approx(np.log(joint.sum()))


def test_a_repeat_is_seen_within_a_part_and_not_across_two():
    ids = np.array([5, 6, 7, 8, 5, 6, 7, 9, 7, 5, 6, 7], np.uint32)
    found = text_weights._repeated_lengths(ids, np.array([0, 9, 12]))
    assert found.tolist() == [0, 0, 0, 0, 1, 2, 3, 0, 1, 0, 0, 0]


def test_a_result_does_not_depend_on_the_rest_of_its_batch(detector):
    alone = detector.detect(MARKED + HUMAN)
    for others in ([HUMAN] * 29, [MARKED, "", HUMAN * 30]):
        assert detector.detect_batch([*others, MARKED + HUMAN])[-1].log10_p == pytest.approx(alone.log10_p)


def test_weights_find_more_than_the_count_in_real_replies():
    from dipmark_vllm import Detector

    detector = Detector.from_config(PARTS / "two-keys.toml")
    result = detector.detect((PARTS / "wholly-marked.txt").read_text("utf-8"))
    z_of_the_count = (result.green - result.trials / 2) / np.sqrt(result.trials / 4)
    assert result.method == "weights" and result.z_score > 1.05 * z_of_the_count


@pytest.mark.slow
def test_false_alarms_hold_and_weights_that_look_at_the_key_are_caught(detector, monkeypatch):
    texts = [HUMAN[start : start + 400] for start in range(0, 10_000, 400)]

    def too_many():
        levels = calibrate(detector, texts, fresh_keys=200).levels
        return [level for level in levels if level.fresh.low > level.declared]

    assert not too_many()
    honest = scoring.Scoring.scores

    def peeking(self, watermark, search):
        is_green = self.count.candidates.green(watermark) > 16
        self.weighted = Weighted(self.count.candidates, (6 + is_green).astype(np.int8), 7)
        return honest(self, watermark, search)

    monkeypatch.setattr(scoring.Scoring, "scores", peeking)
    assert too_many()
