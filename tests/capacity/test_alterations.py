import json

import pytest

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.measure.capacity.alterations import ALTERATIONS, altered, read_human
from dipmark_vllm.measure.capacity.answers import answer_in
from dipmark_vllm.measure.capacity.observation import Observer, word_ends
from tests.samples import HUMAN, MARKED
from tests.support import MODEL

PARAGRAPHS = [f"I wrote sentence number {number} myself." for number in range(300)]


def test_each_edit_does_what_its_row_says():
    reply = "## A list\n" + "".join(f"- Item **{number}** is here.\n" for number in range(40))
    texts = altered(reply, PARAGRAPHS, load_tokenizer(MODEL))
    assert texts == altered(reply, PARAGRAPHS, load_tokenizer(MODEL)) and texts.keys() == ALTERATIONS.keys()
    assert texts["excerpt"] in reply and len(word_ends(texts["excerpt"])) == 81
    assert texts["lost_markdown"].startswith("A list\nItem 0 is here.\n")
    assert 0.8 < len(texts["deleted_words"].split()) / len(reply.split()) < 0.97
    assert reply.strip() in texts["pasting"] and texts["pasting"].count("myself") > 60
    assert "**7** is here. I wrote" in texts["interleaving"]


def test_words_of_a_script_without_spaces_are_deleted_one_by_one():
    texts = altered("\u4f60\u597d" * 200, [], load_tokenizer(MODEL))
    assert 320 < len(texts["deleted_words"]) < 390 and len(texts["excerpt"]) == 200 and "pasting" not in texts


@pytest.mark.parametrize(("text", "is_marked"), [(MARKED, True), (HUMAN, False), ("**", False)])
def test_edited_replies_get_their_own_verdicts(config_file, text, is_marked):
    detector = Detector.from_config(config_file)
    key = detector.keys[0]
    edited = altered(text, PARAGRAPHS, key.tokenizer) | {"replaced": HUMAN}
    found = Observer(detector, key).observe(0, text, key.tokenizer.encode(text).ids, 0, edited).detected_after
    assert (found["lost_markdown"], found["pasting"], found["replaced"]) == (is_marked, is_marked, False)


def test_human_text_is_read_as_paragraphs(tmp_path):
    wrapped = "\r\n\r\n".join(each.replace(" number", "\r\nnumber") for each in PARAGRAPHS)
    (tmp_path / "a.txt").write_bytes(wrapped.encode("utf-8-sig"))
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in PARAGRAPHS))
    assert read_human(tmp_path / "a.txt") == read_human(tmp_path / "a.jsonl") == PARAGRAPHS
    for line, cause in [('{"text": "Too short."}', "too little"), ('{"text": 1}', "line 1")]:
        (tmp_path / "a.jsonl").write_text(line)
        with pytest.raises(DipmarkError, match=cause):
            read_human(tmp_path / "a.jsonl")


def test_a_tool_call_that_its_parser_rewrote_is_measured_without_the_reasoning():
    tokenizer = load_tokenizer(MODEL)
    ids = tokenizer.encode("<think>I will save it.</think> save(note='A fox')").ids
    call = {"function": {"name": "save", "arguments": '{"note": "A fox"}'}}
    steps = {"content": [{"top_logprobs": []}] * len(ids)}
    answer = answer_in(
        {"message": {"content": None, "tool_calls": [call]}, "token_ids": ids, "logprobs": steps}
    )
    assert answer.text == '{"note": "A fox"}'
    assert tokenizer.decode(ids[answer.span(tokenizer)]) == " save(note='A fox')"
