import csv
import html
import io
import json
import textwrap

import pytest

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.records import Reader
from tests.detect.samples import MARKED, browser_page

TEXT = 'Zażółć, "gęślą";\njaźń.'


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(Reader(**options).read(tmp_path / name))

    return read


def contents(records):
    return [
        DipmarkError if isinstance(record.content, DipmarkError) else record.content for record in records
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_encodings(read, encoding):
    line = json.dumps({"text": TEXT}, ensure_ascii=False)
    assert contents(read("a.txt", TEXT.encode(encoding))) == [TEXT]
    assert contents(read("a.jsonl", f"{line}\r\n\r\n{line}".encode(encoding))) == [TEXT, TEXT]


def test_another_encoding_is_named_not_guessed(read):
    assert "--encoding" in str(read("a.txt", TEXT.encode("cp1250"))[0].content)
    assert contents(read("a.txt", TEXT.encode("cp1250"), encoding="cp1250")) == [TEXT]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "empty"),
        ("a.jsonl", b"\n", "empty"),
        ("a.csv", b"", "empty"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("a.pdf", b"%PDF-1.4 cut short", "damaged"),
        ("a.docx", b"not a zip", "damaged"),
        ("a.html", b"<script>alert(1)</script>", "no text"),
        ("a.json", b'{"body": "words"}', "--text-field"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.csv", b"id,body\n1,words", "--text-field"),
        ("a.csv", b"text,Text\na,b", "more than one"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_names_its_cause(read, name, data, cause):
    (record,) = read(name, data)
    assert isinstance(record.content, DipmarkError) and cause in str(record.content)


def test_a_bad_line_spares_the_rest(read):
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


def test_records_without_a_suffix_are_not_taken_for_prose(read):
    lines = '{"text": "a"}\n{"text": "b"}\n'
    assert contents(read("piped", lines)) == contents(read("piped", "\n" + lines)) == ["a", "b"]
    assert contents(read("piped", lines, format="text")) == [lines]
    assert contents(read("piped", '{"name": "a reply in JSON"}')) == ['{"name": "a reply in JSON"}']


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_as_spreadsheets_save_it(read, delimiter):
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
    records = read("a.csv", file.getvalue().encode("utf-8-sig"), text_field="essay", id_field="name")
    assert contents(records) == [TEXT, DipmarkError, "last"]
    assert [(record.line, record.id) for record in records] == [(4, "007"), (7, "8"), (8, "9")]


CHAT = {"choices": [{"message": {"content": "a", "reasoning": "hidden"}}, {"message": {"content": None}}]}
OUTPUT = [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": "a"}]}]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (CHAT, ["a", DipmarkError]),
        ({"custom_id": "x", "response": {"body": CHAT}}, ["a", DipmarkError]),
        ({"choices": [{"text": "a"}]}, ["a"]),
        ({"object": "response", "output": OUTPUT, "text": {"format": {}}}, ["a"]),
        ({"type": "message", "content": [{"type": "thinking"}, {"type": "text", "text": "a"}]}, ["a"]),
        ({"choices": [7]}, [DipmarkError]),
    ],
)
def test_saved_responses(read, response, expected):
    assert contents(read("a.json", json.dumps(response, indent=2))) == expected
    assert contents(read("piped", json.dumps(response, indent=2))) == expected


def test_docx_includes_its_tables(read):
    from docx import Document

    document, file = Document(), io.BytesIO()
    document.add_paragraph("One ").add_run("bold").bold = True
    document.add_table(1, 1).cell(0, 0).text = "A cell"
    document.save(file)
    assert contents(read("a.docx", file.getvalue())) == ["One bold\n\nA cell"]


def test_html_reads_as_it_is_shown(read):
    page = "<title>x</title><p>One\n  <b>bo</b>ld &amp; <!--x-->more<br>line<p>Two<pre>a\n  b</pre>"
    page += "<style>p {}</style>"
    assert contents(read("a.html", page)) == ["One bold & more\nline\n\nTwo\n\na\n  b"]


@pytest.mark.slow
def test_a_pdf_keeps_most_of_the_score(read, detector):
    source = "".join(f"<p>{html.escape(textwrap.fill(part, 60))}</p>" for part in MARKED.split("\n\n"))
    with browser_page() as page:
        page.set_content(source)
        (record,) = read("a.pdf", page.pdf())
        page.set_content("")
        assert "OCR" in str(read("scan.pdf", page.pdf())[0].content)
    assert detector.detect(record.content).z_score > 0.88 * detector.detect(MARKED).z_score
