"""No file and no member of a group is passed over in silence."""

import json
import os

import pytest

from dipmark_vllm.cli.reading import input_files
from dipmark_vllm.reading.groups import pooled
from tests.reading.support import contents, read, zipped

ESSAY = "These are the words of an essay. " * 20


def test_only_a_systems_own_files_are_left_out_of_a_zip():
    junk = {
        "__MACOSX/._a.txt": b"\0\5\x16\7" + bytes(4000),
        "a/.DS_Store": b"\0\0\0\1Bud1",
        "~$a.docx": "Ann",
    }
    essays = dict.fromkeys([".NET.txt", ".drafts/a.txt", "__MACOSX/c.txt", "~$b.txt"], ESSAY)
    assert [record.source for record in read("z", zipped(junk | essays))] == [f"z/{name}" for name in essays]


@pytest.mark.parametrize("encoding", ["utf-8", "cp850"])
def test_a_name_in_a_zip_that_does_not_say_its_encoding(encoding):
    name = "Zoé.txt".encode(encoding)
    placeholder = "x" * len(name)
    (record,) = read("z", zipped({placeholder: ESSAY}).replace(placeholder.encode(), name))
    assert record.source == "z/Zoé.txt"


def test_links_are_followed_once_and_what_is_not_read_is_told(tmp_path, capsys):
    folder, elsewhere = tmp_path / "class", tmp_path / "elsewhere"
    for each in (folder / "own", elsewhere):
        each.mkdir(parents=True)
        (each / "a.txt").write_text(ESSAY)
    links = {"alias": folder / "own", "linked": elsewhere, "loop": folder, "up": tmp_path, "broken": "gone"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (elsewhere / "again").symlink_to(elsewhere)
    (folder / ".hidden").write_text(ESSAY)
    os.mkfifo(folder / "pipe")
    found = [str(path.relative_to(folder)) for path in input_files([folder], None)]
    assert found == ["broken", "linked/a.txt", "own/a.txt"]
    told = capsys.readouterr().err
    assert "up: it is a link" in told and "pipe: it is a pipe" in told


def test_lines_that_only_resemble_results_are_read(tmp_path):
    result = {"source": "a.txt", "verdict": "not_detected", "log10_p": 0}
    files = {
        "ours.jsonl": [{"source": "b.txt", "error": "it is empty"}, result],
        "merged.jsonl": [result, result | {"text": ESSAY}],
        "theirs.jsonl": [{"source": "forum", "text": ESSAY, "verdict": "spam"}],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    (tmp_path / "ours.csv").write_text('"name","verdict","log10_p"\n', "utf-8-sig")
    (tmp_path / "theirs.csv").write_text('"name","verdict","text"\n', "utf-8-sig")
    assert [path.name for path in input_files([tmp_path], None)] == [
        "merged.jsonl",
        "theirs.csv",
        "theirs.jsonl",
    ]


@pytest.mark.parametrize("name", ["a.html", "a.eml", "a.pdf", "a.zip", "a.mbox"])
def test_prose_under_another_suffix_is_read_as_it_is(name):
    for prose in ("Note: the first line.\n\n1 < 2 *and* more.", "From the start it was 9:30.\nSo?"):
        assert contents(read(name, prose)) == [prose]


def test_a_pool_says_that_a_member_was_not_read():
    rows = [{"user": {"name": name}, "text": text} for name, text in [("Ann", "a"), ("Ann", 7), ("Bo", "b")]]
    lines = "\n".join(map(json.dumps, rows))
    _, ann, bo = pooled(read("a.jsonl", lines), "user.name")
    assert (ann.source, bo.source) == ("Ann", "Bo")
    assert "leaves out 1 member" in ann.text.members[0].warnings[0] and not bo.text.members[0].warnings
    *_, bo = pooled(read("a.jsonl", lines + '\n{"user": {"na'), "user.name")
    assert "may belong" in bo.text.members[0].warnings[0]


def test_a_groups_parts_are_pooled_apart_from_its_own_words():
    table = f'by,text\nAnn,"> {ESSAY}\nOne"\nAnn,"> {ESSAY}\nTwo"'
    own, quoted = pooled(read("a.csv", table), "by")
    assert (own.label(), own.text.content) == ({"group": "Ann", "members": 2}, "One\n\nTwo")
    assert quoted.label() == {"group": "Ann", "members": 2, "part": "quotation"}


def test_a_zip_is_read_in_order_of_name_and_a_junk_name_hides_nothing():
    names = ["b.txt", "Thumbs.db", ".git/a.txt", "code/.git/HEAD", "code/.git/config"]
    records = read("z.zip", zipped(dict.fromkeys(names, "word " * 100)))
    assert [record.source for record in records] == ["z.zip/.git/a.txt", "z.zip/Thumbs.db", "z.zip/b.txt"]
