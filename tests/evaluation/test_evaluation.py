"""The evaluation's short cuts give what each library's own code gives."""

import numpy as np
import pytest

from benchmarks.evaluation import essays
from benchmarks.evaluation.essay_tables import outcome
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.detect.evidence import count_evidence
from tests.adapters.test_transformers import tiny_model
from tests.detect.test_model import Chain, written
from tests.samples import HUMAN, MARKED

torch = pytest.importorskip("torch")
watermarking = pytest.importorskip("vllm.v1.watermarking")

from benchmarks.evaluation import baselines, helped  # noqa: E402
from benchmarks.evaluation.arms import ARMS, VOCABULARY, on_whole_vocabulary  # noqa: E402
from benchmarks.evaluation.decoder import BLOCK, Decoder, load_model  # noqa: E402
from benchmarks.evaluation.estimators import Scored, auc  # noqa: E402
from benchmarks.evaluation.generate import Reply, Setting, generate  # noqa: E402
from benchmarks.evaluation.studies import stored  # noqa: E402

pytestmark = pytest.mark.slow

LOOPING = np.random.default_rng(0).integers(2, 6, 120).tolist()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One model, under Transformers' attention and under ours."""
    plain, folder = tiny_model(VOCABULARY), tmp_path_factory.mktemp("model")
    plain.config.eos_token_id = 2
    plain.save_pretrained(folder)
    return plain, load_model(folder, torch.float32)


@torch.inference_mode()
def test_the_decoder_gives_the_models_logits_as_rows_leave(models):
    texts = [[5, 6, 7, 8], [9], [5, 6, 7, 8]]
    decoder = Decoder(models[1], texts)
    for step in range(BLOCK + 2):
        tokens = torch.tensor([10, 20, 30]) + step
        decoder.advance(tokens, torch.tensor([step < 3, True, True]))
        texts = [[*text, token] for text, token in zip(texts, tokens.tolist(), strict=True)]
    assert decoder.rows.tolist() == [1, 2]
    expected = torch.cat([models[0](torch.tensor([text])).logits[:, -1] for text in texts[1:]])
    torch.testing.assert_close(decoder.logits, expected, atol=1e-4, rtol=0)


def test_peers_mark_candidates_as_they_mark_the_whole_vocabulary():
    torch.manual_seed(0)
    ids, candidates = torch.randint(VOCABULARY, (2, 7)), torch.randperm(VOCABULARY)[:20].view(2, 10)
    log_p = torch.randn(2, 10).log_softmax(-1)
    synthid, whole = ARMS["synthid"].marker(1), on_whole_vocabulary(ARMS["synthid"].processor(1))
    for length in (1, 2):
        arguments = ids[:, :length], candidates, log_p
        torch.testing.assert_close(synthid(*arguments).exp(), whole(*arguments).exp())
    gumbel, own = ARMS["gumbel"].marker(1), watermarking.GumbelWatermarker(ARMS["gumbel"].key(1))
    logits = torch.full((2, VOCABULARY), -torch.inf).scatter(1, candidates, log_p)
    for length in (5, 6, 7):
        chosen = candidates[gumbel(ids[:, :length], candidates, log_p) == 0]
        assert torch.equal(chosen, own.sample(logits, ids[:, length - 4 : length]).token_ids)


def test_summed_terms_give_each_detectors_own_p_value():
    expected = {
        "layered": np.exp(count_evidence(ARMS["layered"].watermark(1), [np.array(LOOPING)]).log_p[0]),
        "gumbel": watermarking.GumbelWatermarkDetector(ARMS["gumbel"].key(1)).detect(LOOPING).p_value,
        "dual-key": watermarking.DualKeyGumbelWatermarkDetector(ARMS["gumbel"].key(1))
        .detect(LOOPING)
        .p_value,
        "green": ARMS["green"].detector(1)(torch.tensor([LOOPING]), return_dict=True).p_value[0],
    }
    for arm, p_value in expected.items():
        assert 10 ** Scored.of(arm, [Reply(arm, 1, 0, LOOPING)]).log10_p[0] == pytest.approx(p_value)


def test_every_arm_is_found_by_its_own_detector_and_unmarked_text_is_not(models):
    torch.manual_seed(0)
    replies = [Reply(arm, 1, 0) for arm in ("unmarked", "layered", "gumbel", "paper", "synthid", "green")]
    generate(models[1], replies, [[5, 6]] * len(replies), Setting(1.0), 60, may_end=False)
    for arm in (reply.arm for reply in replies[1:]):
        assert Scored.of(arm, replies).detected().all()
        assert not Scored.of(arm, replies, lambda _: replies[0].ids).detected(1e-3).any()


def test_tokens_to_detect_is_not_cut_short_by_short_replies(monkeypatch):
    monkeypatch.setattr("benchmarks.evaluation.estimators.RESAMPLES", 5)
    terms = [np.array([1.0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 1, 0])] * 61  # two thirds are green
    scored = Scored("paper", [Reply("paper", 0, prompt) for prompt in range(61)], terms)
    divergence = 2 / 3 * np.log(4 / 3) + 1 / 3 * np.log(2 / 3)
    assert scored.tokens_to_detect[0] == pytest.approx(np.log(1e4) / divergence, rel=0.06)
    assert np.isnan(scored.tokens_to_detect_unchained()[0])


def test_auc_counts_a_tie_as_half():
    assert auc(np.array([1.0, 3]), np.array([1.0, 2]), [0, 1])[0] == 0.625


def test_finished_work_is_not_done_again(tmp_path):
    path = tmp_path / "study" / "0.json"
    with pytest.raises(ZeroDivisionError):
        stored(path, lambda: 1 / 0)
    assert stored(path, lambda: [1]) == stored(path, lambda: [2]) == [1]


def test_the_normal_tail_is_close_to_the_detectors_exact_one(detector):
    chain, watermark = Chain(detector.keys[0].tokenizer), ARMS["layered"].watermark(1)
    ids = np.array(written(watermark, 150), np.uint32)
    estimate = helped.layered_log_p(*helped.layered_terms(1, ids, chain).sum(axis=1)) / np.log(10)
    exact = Detector((DetectorKey("key", watermark, chain.tokenizer, model=chain),)).detect(ids).log10_p
    assert exact < -4 and estimate == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize("cost", [baselines.plain_cost, baselines.alignment_cost])
def test_kuditipudis_detectors_find_their_own_mark_under_its_key_alone(cost):
    mark, ids = ARMS["kuditipudi"].marker(1), [0]
    candidates = torch.arange(200)[None]
    for _ in range(40):
        ids.append(int(mark(torch.tensor([ids]), candidates, torch.zeros(1, 200).log_softmax(-1)).argmax()))
    other_keys = [cost(key, ids[1:]) for key in range(2, 52)]
    assert cost(1, ids[1:]) < min(other_keys) - 3 * np.std(other_keys)


@pytest.mark.parametrize("kind", [essays.pasted, essays.interleaved])
def test_an_essay_knows_which_of_its_characters_are_marked(detector, kind):
    reply = Reply("layered", 1, 1, detector.keys[0].tokenizer.encode(MARKED).ids)
    (essay,) = essays.essays(kind, [reply], [HUMAN], count=1)
    marked, others = ("".join(np.array(list(essay.text))[essay.is_marked == is_]) for is_ in (True, False))
    assert " ".join(marked.split()) in " ".join(MARKED.split()) and " ".join(others.split()) in HUMAN

    found = outcome(detector, essay)
    assert found.is_found and found.is_found_if_told
    assert found.rightly_highlighted > max(0.9 * found.highlighted, 0.5 * found.marked)
