import numpy as np
import pytest
from scipy.special import entr

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.measure.capacity.observation import LENGTHS, Observer, step_entropy, visible_span, word_ends
from dipmark_vllm.measure.capacity.prompts import Prompt, read_prompts
from dipmark_vllm.reading.replies import visible_text
from dipmark_vllm.scheme import History, Sampling, draw
from tests.support import MODEL


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(MODEL)


@pytest.mark.parametrize(
    ("text", "count"),
    [("It's well-known - isn't it?", 4), ("Zażółć  gęślą\njaźń", 3), ("你好，世界。ok", 5), (" ", 0)],
)
def test_words_are_counted(text, count):
    assert len(word_ends(text)) == count


@pytest.mark.parametrize("answer", ["Yes.", "Größe 🦀 zählt"])
def test_reasoning_is_left_out_even_where_it_drafts_the_answer(tokenizer, answer):
    content = f"<think>I will say {answer} now</think>\n{answer}<|im_end|>"
    ids = tokenizer.encode(content).ids
    span = visible_span(
        tokenizer, ids, visible_text({"message": {"content": content.removesuffix("<|im_end|>")}})
    )
    assert (tokenizer.decode(ids[span]), span.stop) == (answer, len(ids) - 1)
    assert visible_span(tokenizer, ids, "something else") is None


def test_a_marked_reply_is_reduced_to_counts(config_file, tokenizer):
    detector = Detector.from_config(config_file)
    key, rng, history, ids = detector.keys[0], np.random.default_rng(0), History(3), []
    # "s" joins the word before it when the text is tokenised again.
    tokens = np.array(
        tokenizer.encode(" cat dog bird tree road lamp hill boat").ids + tokenizer.encode("s").ids
    )
    for _ in range(100):
        p, texture_key = np.full(9, 1 / 9), history.texture_key()
        ids.append(
            draw(tokens, key.watermark.reweight(texture_key, tokens, p) if texture_key else p, rng.random())
        )
        history.extend(ids[-1:])
    seen = Observer(detector, key).observe(0, tokenizer.decode(ids), ids, 0)
    assert (seen.tokens, seen.keyed, seen.words) == (100, 97, len(tokenizer.decode(ids).split()))
    assert seen.repeated == 97 - len({tuple(ids[i : i + 3]) for i in range(97)})
    assert 0.3 < seen.text_signal / seen.signal < 0.9
    assert len(seen.detected_by_words) == sum(length <= seen.words for length in LENGTHS)
    assert seen.detected and seen.detected_by_tokens[-1] and not seen.detected_by_tokens[0]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7), Sampling(top_p=0.9), Sampling(top_k=10)])
def test_entropy_counts_the_tokens_that_are_not_listed(sampling):
    logits = -1.5 * np.log(np.arange(1, 50_000))
    listed = (logits - np.logaddexp.reduce(logits))[:20]
    exact = entr(sampling.distribution(logits)[1]).sum()
    assert step_entropy(listed, sampling) == pytest.approx(exact, rel=0.05)
    if sampling == Sampling():
        assert entr(sampling.distribution(listed)[1]).sum() < 0.75 * exact


def test_prompts_as_people_save_them(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(
        '\ufeff{"prompt": "a\u2028b", "language": "pl", "group": 1}\r\n\r\n{"prompt": "c"}'.encode()
    )
    assert read_prompts(path) == [Prompt("a\u2028b", "pl, 1"), Prompt("c")]
    (tmp_path / "plain.txt").write_text("one\n\ntwo\n")
    assert read_prompts(tmp_path / "plain.txt") == [Prompt("one"), Prompt("two")]
    assert len({prompt.group for prompt in read_prompts()}) == 3


@pytest.mark.parametrize(
    "line",
    [
        *("plain", "[]", '"a"', '{"text": "a"}', '{"prompt": 1}', '{"prompt": "\\ud800"}'),
        *('{"messages": []}', '{"messages": "Hi"}', '{"messages": ["Hi"]}', '{"prompt": "a", "stop": NaN}'),
    ],
)
def test_a_bad_prompt_is_named_by_line(tmp_path, line):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n' + line)
    with pytest.raises(DipmarkError, match="line 2"):
        read_prompts(tmp_path / "p.jsonl")
