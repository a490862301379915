import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models import Prompt
from dipmark_vllm.reading import record as record_module
from dipmark_vllm.reading import text_records
from dipmark_vllm.reading.groups import pooled
from dipmark_vllm.reading.record import FieldNames
from tests.reading.support import contents, errors, read

TEXT = 'Zażółć, "gęślą";\njaźń.'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_encodings(encoding):
    line = json.dumps({"text": TEXT}, ensure_ascii=False)
    assert contents(read("a.txt", TEXT.encode(encoding))) == [TEXT]
    assert contents(read("a.jsonl", f"{line}\r\n\r\n{line}".encode(encoding))) == [TEXT, TEXT]


def test_another_encoding_is_named_not_guessed():
    assert "--encoding" in str(read("a.txt", TEXT.encode("cp1250"))[0].text)
    assert contents(read("a.txt", TEXT.encode("cp1250"), encoding="cp1250")) == [TEXT]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "empty"),
        ("a.jsonl", b"\n", "empty"),
        ("a.csv", b"", "empty"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0", "an image, which is not read; ask for"),
        ("a.bin", b"\x7fELF\0", "binary"),
        ("a.txt.gz", b"\x1f\x8b\x08", "unpack it"),
        ("a.gdoc", b'{"url": "https://example.org", "doc_id": "1"}', "shortcut"),
        ("a.url", b"[InternetShortcut]\nURL=https://example.org", "shortcut"),
        ("a.toml", b'[keys.a]\nsecret = "' + b"5a" * 16 + b'"', "key config"),
        ("a.secret", b"5a" * 16 + b"\n", "secret"),
        ("a.json", b'{"messages": [{"role": "user", "content": "Hi"}]}', "too few words"),
        ("a.pdf", b"%PDF-1.4 cut short", "damaged"),
        ("a.docx", b"not a zip\0", "damaged"),
        ("a.html", b"<script>alert(1)</script>", "no text"),
        ("a.jsonl", b'{"body": "word"}', "--text-field"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.csv", b"id,body\n1,words", "--text-field"),
        ("a.csv", b"text,Text\na,b", "more than one"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_names_its_cause(name, data, cause):
    (record,) = read(name, data)
    assert isinstance(record.text, DipmarkError) and cause in str(record.text)


def test_a_bad_line_spares_the_rest():
    records = read(
        "a.jsonl", b'{"id": "a", "text": "x"}\n{"te\n{"id": 7}\n{"text": "\xff"}\n{"token_ids": [1]}'
    )
    assert contents(records) == ["x", DipmarkError, DipmarkError, DipmarkError, [1]]
    assert [(record.line, record.id) for record in records] == [
        (1, "a"),
        (2, None),
        (3, 7),
        (4, None),
        (5, None),
    ]


def test_records_without_a_suffix_are_not_taken_for_prose():
    lines = '{"text": "a"}\n{"text": "b"}\n'
    assert contents(read("piped", lines)) == contents(read("piped", "\n" + lines)) == ["a", "b"]
    assert contents(read("piped", lines, format="text")) == [lines]
    assert contents(read("piped", '{"name": "a reply in JSON"}')) == ['{"name": "a reply in JSON"}']


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "piped"])
def test_the_suffix_does_not_decide_between_prose_json_and_its_lines(name):
    records = [{"text": "a"}, {"text": "b"}]
    for saved in (json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
        assert contents(read(name, saved)) == ["a", "b"]
    assert contents(read(name, "[Dear Ann]\nIt is prose.")) == ["[Dear Ann]\nIt is prose."]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_as_spreadsheets_save_it(delimiter):
    file = io.StringIO()
    rows = [
        ["Essays"],
        [],
        ["Name", " Essay "],
        ["007", TEXT],
        ["", ""],
        ["8", "split", "badly"],
        ["9", "last"],
    ]
    csv.writer(file, delimiter=delimiter).writerows(rows)
    records = read("a.csv", file.getvalue().encode("utf-8-sig"), names=FieldNames("essay", "name"))
    assert contents(records) == [TEXT, DipmarkError, "last"]
    assert [(record.line, record.id) for record in records] == [(4, "007"), (7, "8"), (8, "9")]


CHAT = {"choices": [{"message": {"content": "a", "reasoning": "hm"}}, {"message": {"content": None}}]}
OUTPUT = [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": "a"}]}]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (CHAT, ["a", DipmarkError]),
        ({"custom_id": "x", "response": {"body": CHAT}}, ["a", DipmarkError]),
        ({"choices": [{"text": "a"}]}, ["a"]),
        ({"object": "response", "output": OUTPUT, "text": {"format": {}}}, ["a"]),
        ({"type": "message", "content": [{"type": "thinking"}, {"type": "text", "text": "a"}]}, ["a"]),
        ({"choices": [{"message": {"content": "<think>hidden</think>a"}}]}, ["a"]),
        ({"choices": [{"text": "", "token_ids": [1, 2]}]}, [[1, 2]]),
        ({"custom_id": "x", "result": {"message": {"type": "message", "content": "a"}}}, ["a"]),
        ({"choices": [{"message": 7}]}, [DipmarkError]),
    ],
)
def test_saved_responses(response, expected):
    assert contents(read("a.json", json.dumps(response, indent=2))) == expected
    assert contents(read("piped", json.dumps(response, indent=2))) == expected


def test_a_line_over_the_limit_spares_the_rest(monkeypatch):
    for module in (record_module, text_records):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 100)
    lines = [json.dumps({"text": text}) for text in ("a", "b" * 350, "c")]
    records = read("a.jsonl", "\n".join(lines))
    assert contents(records) == ["a", DipmarkError, "c"] and [record.line for record in records] == [1, 2, 3]


@pytest.mark.parametrize("title", ["Text", "Text,", "Text,\n,"])
def test_a_title_that_reads_text_is_not_taken_for_the_header(title):
    assert contents(read("a.csv", f"{title}\nID,Text\n1,words\n")) == ["words"]
    assert contents(read("a.csv", f"{title}\nID,Essay\n1,words\n")) == [DipmarkError] * 2


def events(*chunks):
    return "".join(f"event: x\ndata: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def chat_chunk(index, finish=None, **delta):
    return {"id": "c", "choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def completion_chunk(text, finish=None):
    return {"id": "c", "object": "text_completion", "choices": [{"text": text, "finish_reason": finish}]}


STREAMS = {
    "chat": [
        chat_chunk(0, reasoning="hidden"),
        chat_chunk(0, content="On"),
        chat_chunk(1, content="<think>hidden</think>Two"),
        chat_chunk(0, "stop", content="e"),
        {"id": "c", "object": "chat.completion.chunk", "choices": [], "usage": {}},
    ],
    "completions": [completion_chunk("On"), completion_chunk("e", "length"), completion_chunk("Two")],
    "messages": [
        {"type": "message_start", "message": {"id": "m"}},
        {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "hidden"}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "One"}},
        {"type": "message_stop"},
        {"type": "message_start", "message": {"id": "n"}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Two"}},
    ],
    "responses": [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.reasoning_text.delta", "delta": "hidden"},
        {"type": "response.output_text.delta", "delta": "One"},
        {"type": "response.output_text.done", "text": "One"},
        {"type": "response.completed", "response": {}},
        {"type": "response.output_text.delta", "delta": "Two"},
    ],
}


@pytest.mark.parametrize("route", STREAMS)
def test_saved_streams(route):
    chunks = STREAMS[route]
    forms = {
        "a.txt": events(*chunks),
        "piped": "\n".join(map(json.dumps, chunks)),
        "a.json": json.dumps(chunks),
    }
    for name, saved in forms.items():
        assert contents(read(name, saved)) == ["One", "Two"], name


TURNS = [
    ("system", "Be kind."),
    ("user", "Why?"),
    ("assistant", "<think>Hm</think>One"),
    ("user", "And?"),
    ("assistant", "Two"),
]
CHATS = {
    "messages": {"messages": [{"role": role, "content": text} for role, text in TURNS]},
    "bare list": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS],
    "ChatGPT": [
        {"mapping": {"root": {"message": None}} | {
            text: {"message": {"author": {"role": role}, "content": {"parts": [text]}}} for role,
            text in TURNS
        }}
    ],
    "Claude": [
        {"chat_messages": [{"sender": role.replace("user", "human"), "text": text} for role, text in TURNS]}
    ],
}  # fmt: skip


@pytest.mark.parametrize("form", CHATS)
def test_a_chat_gives_its_replies_with_only_system_and_user_turns_as_prompts(form):
    *records, prompts = read("a.json", json.dumps(CHATS[form]))
    assert (str(prompts.part), prompts.text.content) == ("prompt", "Be kind.\n\nWhy?\n\nAnd?")
    assert contents(records) == ["One", "Two"]
    assert [record.text.prompt for record in records] == [
        Prompt("Why?", "Be kind."),
        Prompt("Why?\n\nAnd?", "Be kind."),
    ]
    (pool,) = pooled(records, "conversation")
    assert pool.text.content == "One\n\nTwo"


def test_grouping_names_the_records_that_lack_the_field():
    rows = [{"text": "a", "by": "Ann"}, {"text": "b"}, {"text": "c", "by": " Ann"}, {"text": "d", "by": 7}]
    lacking, ann, seven = pooled(read("a.jsonl", "\n".join(map(json.dumps, rows))), "by")
    assert "no `by`" in errors([lacking])[0]
    assert (ann.label(), ann.text.content, seven.text.content) == (
        {"group": "Ann", "members": 2},
        "a\n\nc",
        "d",
    )


PROSE = [f"This is passage number {name}, and it has enough words to be checked." for name in "ABCDEFGH"]
json_values = st.recursive(
    st.sampled_from([*PROSE, "assistant", "user", "message", "response", "thinking", 7, None]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "role",
                    "content",
                    "type",
                    "message",
                    "choices",
                    "object",
                    "output",
                    "parts",
                    "reasoning",
                    "x",
                    "id",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=12,
)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.dictionaries(st.sampled_from(["messages", "choices", "x"]), json_values, min_size=1))
def test_no_string_of_prose_is_lost_whatever_the_shape(value):
    line = json.dumps(value)
    read_text = " ".join(map(str, contents(read("a.jsonl", line))))
    assert [prose for prose in PROSE if prose in line and prose not in read_text] == []


def parts_of(records):
    return [(record.label().get("part"), record.text.content) for record in records]


def test_reasoning_and_tool_calls_are_parts_in_a_response_and_in_its_stream():
    call = {"function": {"name": "send", "arguments": json.dumps({"body": PROSE[2]})}}
    message = {"content": PROSE[0], "reasoning": PROSE[1], "tool_calls": [call]}
    expected = [(None, PROSE[0]), ("reasoning", PROSE[1]), ("tool call", call["function"]["arguments"])]
    assert parts_of(read("a.json", json.dumps({"choices": [{"message": message}]}))) == expected

    halves = [{"reasoning": PROSE[1][:9]}, {"reasoning": PROSE[1][9:]}, {"content": PROSE[0]}]
    chunks = [chat_chunk(0, **delta) for delta in [*halves, {"tool_calls": [call]}]]
    assert parts_of(read("a.txt", events(*chunks))) == expected


@pytest.mark.parametrize(
    "mention", ["Use <think> to begin.", "It ends with </think> there.", "<think>x</think>"]
)
def test_a_reply_that_mentions_a_tag_loses_nothing(mention):
    text = f"{PROSE[0]} {mention} {PROSE[1]}"
    assert parts_of(read("a.json", json.dumps({"choices": [{"text": text}]}))) == [(None, text)]


def test_a_users_turn_is_never_a_reply_and_an_unknown_sender_is_named():
    turns = [{"sender": "User", "text": PROSE[0]}, {"sender": "Tutor", "text": PROSE[1]}]
    assert parts_of(read("a.json", json.dumps({"log": turns}))) == [
        ("prompt", PROSE[0]),
        ("other text by Tutor at log[].text", PROSE[1]),
    ]


def test_a_finish_reason_is_not_reasoning():
    choice = {"message": {"content": f"<think>{PROSE[0]}</think>{PROSE[1]}"}, "finish_reason": "stop"}
    expected = [(None, PROSE[1]), ("reasoning", PROSE[0])]
    assert parts_of(read("a.json", json.dumps({"choices": [choice]}))) == expected


def test_the_line_that_describes_a_chat_is_no_error():
    turns = [{"message": {"role": role, "content": PROSE[0]}} for role in ("user", "assistant")]
    saved = "\n".join(map(json.dumps, [{"type": "session", "id": "s1"}, *turns]))
    assert parts_of(read("a.jsonl", saved)) == [("prompt", PROSE[0]), (None, PROSE[0])]


def test_a_message_with_an_empty_text_is_read_from_its_content():
    message = {"sender": "assistant", "text": "", "content": [{"type": "text", "text": PROSE[0]}]}
    saved = "\n".join(map(json.dumps, [message, {"text": ""}]))
    assert parts_of(read("a.jsonl", saved)) == [(None, PROSE[0]), (None, "")]


def test_a_stray_control_character_does_not_make_a_text_binary():
    text = f"GIF89a is a format.\x02 {PROSE[0]}"
    assert parts_of(read("a.txt", text)) == [(None, text)]
