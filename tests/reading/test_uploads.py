"""An upload is read in a child process, and gives what the same file gives on the command line."""

import hashlib
import json
import threading
from dataclasses import replace

import pytest

from dipmark_vllm.detect import Document
from dipmark_vllm.reading import json_records, packing, reader
from dipmark_vllm.reading.reader import Reader
from dipmark_vllm.reading.record import FieldNames, Record
from dipmark_vllm.reading.sandbox import read_upload
from tests.reading.support import contents, errors, read, zipped

CHAT = [{"role": "user", "content": "Why is the sky so blue?"}, {"role": "assistant", "content": "It is."}]


def shown(records):
    return [(each.label(), each.digests, repr(contents([each])), errors([each])) for each in records]


@pytest.mark.slow
def test_an_upload_gives_the_same_records_with_no_parsing_here(monkeypatch):
    files = {
        "a.json": json.dumps(CHAT),
        "b.csv": "id,essay\n7,words",
        "c.html": "<p>A <b>page</b></p>",
        "d": "",
    }
    data = zipped(files)
    expected = read("a.zip", data, names=FieldNames("essay"))
    monkeypatch.setattr(reader, "kind_of", None)
    records = list(read_upload(Reader(names=FieldNames("essay")), data, "a.zip"))
    assert shown(records) == shown(expected)
    assert records[0].text.prompt == expected[0].text.prompt is not None
    assert records[-2].text.formatting == expected[-2].text.formatting != []


@pytest.mark.slow
def test_a_stopped_upload_ends_in_an_error_and_spares_the_next():
    stop = threading.Event()
    stop.set()
    assert errors(read_upload(Reader(), b"words", "a.txt", stop))
    assert contents(read_upload(Reader(), b"words", "a.txt")) == ["words"]


def test_each_member_has_the_digests_of_its_own_bytes():
    inner = zipped({"a.txt": "words"})
    (record,) = read("class.zip", zipped({"inner.zip": inner}))
    assert record.digests == tuple(hashlib.sha256(data).hexdigest() for data in (inner, b"words"))


def test_json_of_too_many_objects_is_refused_unparsed(monkeypatch):
    monkeypatch.setattr(json_records, "_MOST_BRACKETS", 100)
    for name in ("a.json", "a.jsonl", "a.txt"):
        (error,) = errors(read(name, json.dumps([{}] * 101)))
        assert "more than the limit" in error


def test_what_leaves_the_sandbox_is_bounded(monkeypatch):
    monkeypatch.setattr(packing, "MOST_WEIGHT", 10_000)
    small = Record("a", Document("words"))
    records = [replace(small, text=Document([{}])), replace(small, id=[{}] * 9000), small]
    records += [replace(small, text=Document("words", prompt="p" * 10_000)), small]
    arrived = list(map(packing.unpacked, json.loads(json.dumps(list(packing.packed(records, "a"))))))
    assert len(arrived) == 4 and contents(arrived)[2] == "words"
    assert all(map(str.__contains__, errors(arrived), ["not a token", "its id", "too much text"]))
