"""Documents, archives and e-mails, and what is said of the parts that are not read."""

import html
import os
import re
import signal
import subprocess
import sys
import textwrap
import zipfile
from email.message import EmailMessage

import pytest

from dipmark_vllm.detect.rewriting import rewrite
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import containers, losses, sandbox
from tests.reading.support import contents, errors, read, zipped
from tests.samples import HUMAN, JOURNEYS, MARKED, PARTS, browser_page
from tests.support import program


def docx(body, **other_parts):
    """A real file's package, around another body."""
    with zipfile.ZipFile(JOURNEYS / "docx-no-suffix.bin") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    names = (
        'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
        'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" '
        'xmlns:wps="http://schemas.microsoft.com/office/word/2010/wordprocessingShape" '
        'xmlns:v="urn:schemas-microsoft-com:vml"'
    )
    parts["word/document.xml"] = f"<w:document {names}><w:body>{body}</w:body></w:document>"
    return zipped(parts | other_parts)


def paragraph(text):
    return f"<w:p><w:r><w:t>{html.escape(text)}</w:t></w:r></w:p>"


def test_a_docx_gives_its_tables_and_each_text_box_once():
    box = f"<w:txbxContent>{paragraph('In a box')}</w:txbxContent>"
    drawing = (
        f'<w:p><w:r><mc:AlternateContent><mc:Choice Requires="wps">'
        f"<w:drawing><wps:txbx>{box}</wps:txbx></w:drawing></mc:Choice>"
        f"<mc:Fallback><w:pict><v:textbox>{box}</v:textbox></w:pict></mc:Fallback>"
        "</mc:AlternateContent></w:r></w:p>"
    )
    table = f"<w:tbl><w:tr><w:tc>{paragraph('A cell')}</w:tc></w:tr></w:tbl>"
    (text,) = contents(read("a.docx", docx(paragraph("Tom & a < b") + drawing + table)))
    assert [text.count(words) for words in ("Tom & a < b", "In a box", "A cell")] == [1, 1, 1]


def test_a_decomposed_accent_costs_a_page_none_of_its_formatting():
    page = "<html><body><p><b>Note:</b> Zoe{} wrote this.</p></body></html>"
    (record,) = read("a.html", page.format("\u0308"))
    assert rewrite(record.text.content, [lambda _: record.text.formatting]) == "**Note:** Zoë wrote this."
    (as_entity,) = read("a.html", page.format("&#776;"))
    assert "formatting was lost" in as_entity.text.warnings[0]


def test_an_opendocument_list_keeps_its_bullets_and_its_bold():
    with zipfile.ZipFile(JOURNEYS / "odt.odt") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    styles = (
        '<office:automatic-styles><style:style style:name="T"><style:text-properties fo:font-weight="bold"/>'
        '</style:style><text:list-style style:name="L"><text:list-level-style-bullet text:level="1"/>'
        "</text:list-style></office:automatic-styles>"
    )
    body = (
        '<office:body><office:text><text:list text:style-name="L"><text:list-item><text:p>'
        '<text:span text:style-name="T">Pack:</text:span> light'
        "</text:p></text:list-item></text:list></office:text></office:body>"
    )
    head = re.match(".*?<office:document-content[^>]*>", parts["content.xml"].decode(), re.DOTALL)[0]
    (record,) = read(
        "a.odt", zipped(parts | {"content.xml": f"{head}{styles}{body}</office:document-content>"})
    )
    assert rewrite(record.text.content, [lambda _: record.text.formatting]) == "- **Pack:** light"


@pytest.mark.parametrize(
    ("part", "data", "warning"),
    [
        ("word/media/image1.png", os.urandom(40_000), "pictures"),
        ("word/embeddings/oleObject1.bin", b"x", "embedded file"),
    ],
    ids=["picture", "object"],
)
def test_a_part_that_was_not_read_is_named(part, data, warning):
    (whole,) = read("a.docx", docx(paragraph(HUMAN[:500])))
    (partial,) = read("a.docx", docx(paragraph(HUMAN[:500]), **{part: data}))
    assert not whole.text.warnings and warning in " ".join(partial.text.warnings)


OWN = "These are the pupil's own words."
THEIRS = "A dozen or more further words that somebody else put into this file at a later time."


def labelled(records):
    return [(record.label().get("part"), record.text.content) for record in records]


def test_what_only_the_source_holds_is_checked_as_other_text():
    diagram = {"word/diagrams/data1.xml": f"<a><t>{THEIRS}</t></a>"}
    records = read("a.docx", docx(paragraph(OWN), **diagram))
    assert labelled(records) == [(None, OWN), ("other text", THEIRS)]
    assert records[0].text.warnings == [losses.UNPLACED]


def test_the_same_letters_with_other_spaces_are_no_loss():
    respaced = THEIRS.replace("or more", "ormore").replace("that some", "thatsome").replace("this f", "thisf")
    assert not losses.missed(respaced, [THEIRS]) and losses.missed(respaced, [OWN])


@pytest.mark.parametrize(
    ("run", "part"),
    [
        ('<w:del w:author="Ann"><w:r><w:delText>{}</w:delText></w:r></w:del>', "deleted text by Ann"),
        ("<w:r><w:rPr><w:vanish/></w:rPr><w:t>{}</w:t></w:r>", "hidden text"),
    ],
)
def test_a_docx_keeps_deleted_and_hidden_text_apart(run, part):
    body = f"{paragraph(OWN)}<w:p>{run.format(THEIRS)}</w:p>"
    assert labelled(read("a.docx", docx(body))) == [(None, OWN), (part, THEIRS)]


@pytest.mark.parametrize(
    ("group", "part"),
    [(r"{\*\atnauthor Ann}{\*\annotation %s}", "comment by Ann"), (r"{\v %s}", "hidden text")],
)
def test_an_rtf_keeps_comments_and_hidden_text_apart(group, part):
    rtf = rf"{{\rtf1\ansi {OWN}{group % THEIRS}\par}}"
    assert labelled(read("a.rtf", rtf)) == [(None, OWN), (part, THEIRS)]


def test_an_opendocument_comment_names_its_author():
    with zipfile.ZipFile(JOURNEYS / "odt.odt") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    comment = f"<office:annotation><dc:creator>Ann</dc:creator><text:p>{THEIRS}</text:p></office:annotation>"
    content = parts["content.xml"].replace(b"</text:p>", f"{comment}</text:p>".encode(), 1)
    (_, own), theirs = labelled(read("a.odt", zipped(parts | {"content.xml": content})))
    assert theirs == ("comment by Ann", THEIRS) and THEIRS not in own


@pytest.mark.parametrize(
    ("markup", "part"),
    [
        ("<!-- {} -->", "comment"),
        ("<del>{}</del>", "deleted text"),
        ("<style>.a {{display: none}}</style><p class=a>{}", "hidden text"),
        ("<blockquote>{}</blockquote>", "quotation"),
        ('<input value="{}">', "other text"),
        pytest.param("<div>" * 5000 + "{}", "other text", id="too deep"),
    ],
)
def test_a_page_keeps_its_parts_apart(markup, part):
    page = f"<html><body><p>{OWN}</p>{markup.format(THEIRS)}"
    assert labelled(read("a.html", page)) == [(None, OWN), (part, THEIRS)]


@pytest.mark.parametrize(
    "markup",
    ["<blockquote>{}</blockquote>", "<!-- a --></body></html>{}", "<div><font>" * 200 + "{}"],
    ids=["wholly quoted", "after the end", "deep"],
)
def test_a_page_has_its_body_wherever_it_lies(markup):
    assert labelled(read("a.html", f"<html><body>{markup.format(THEIRS)}")) == [(None, THEIRS)]


def test_an_embedded_document_is_read_as_a_file():
    inner = {"word/embeddings/inner.docx": docx(paragraph(THEIRS))}
    records = read("a.docx", docx(paragraph(OWN), **inner))
    assert contents(records) == [OWN, THEIRS] and records[1].source == "a.docx/inner.docx"


def test_a_damaged_pdf_and_a_locked_one_are_explained():
    (damaged,) = read("a.pdf", (PARTS / "damaged-stream.pdf").read_bytes())
    assert "Part of the PDF is damaged" in damaged.text.warnings[0]
    other_password = re.sub(rb"(/U\s*[<(]).", rb"\g<1>0", (JOURNEYS / "pdf-aes-no-password.pdf").read_bytes())
    assert "save a copy without the password" in errors(read("a.pdf", other_password))[0]


def test_html_reads_as_it_is_shown_even_without_the_end_of_its_head():
    page = (
        "<html><head><title>x</title><style>p {}</style><body><p>One\n  <b>bo</b>ld &amp; "
        "<!--x-->more<br>line"
    )
    assert contents(read("a.html", page + "<p>Two<pre>a\n  b</pre>")) == [
        "One bold & more\nline\n\nTwo\n\na\n  b"
    ]


def test_a_page_is_decoded_as_it_declares():
    page = '<html><meta charset="windows-1250"><p>Zażółć</p>'
    assert (
        contents(read("a.html", page.encode("cp1250")))
        == contents(read("a.html", page.encode("utf-16")))
        == ["Zażółć"]
    )


@pytest.mark.slow
def test_many_line_breaks_are_read():
    (text,) = contents(read("a.html", "<html><body>" + "word<br>" * 50_000))
    assert text.split() == ["word"] * 50_000


def test_each_member_of_an_archive_is_a_record_and_a_bad_one_spares_the_rest():
    inner = zipped({"c.docx": docx(paragraph("Three"))})
    records = read(
        "a.zip", zipped({"x/a.txt": "One", "b.pdf": "%PDF-1.4", "in.zip": inner, "__MACOSX/._a": "\0"})
    )
    assert [record.source for record in records] == ["a.zip/b.pdf", "a.zip/in.zip/c.docx", "a.zip/x/a.txt"]
    assert contents(records) == [DipmarkError, "Three", "One"]


def test_nesting_and_unpacking_have_limits():
    nested = b"words"
    for _ in range(containers.MAX_DEPTH + 1):
        nested = zipped({"in": nested})
    assert "deeper than the limit" in errors(read("a.zip", nested))[0]
    *within, last = read(
        "a.zip", zipped({f"{number}.txt": "a" for number in range(containers.MAX_MEMBERS + 5)})
    )
    assert len(within) == containers.MAX_MEMBERS and "the rest was not read" in str(last.text)


def test_an_email_gives_its_body_once_and_each_attachment():
    forwarded, message = EmailMessage(), EmailMessage()
    forwarded.set_content("Inner")
    message["From"] = "ann@example.org"
    message.set_content("Body")
    message.add_alternative("<p>Body</p>", subtype="html")
    message.add_attachment(docx(paragraph("Essay")), "application", "octet-stream", filename="essay.docx")
    message.add_attachment(b"\x89PNG\r\n", "image", "png", filename="scan.png")
    message.add_attachment(forwarded)
    records = read("mail", message.as_bytes())
    assert contents(records) == ["Body", "Essay", DipmarkError, "Inner\n"]
    assert records[1].source == "mail/essay.docx" and records[1].fields["from"] == "ann@example.org"


@pytest.mark.parametrize("fault", [signal.SIGSEGV, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_reader_that_crashes_or_hangs_costs_one_record(fault, monkeypatch):
    ask, asked = sandbox.Child.ask, []

    def faulty(parser, *arguments, **limits):
        asked.append(arguments)
        if len(asked) == 2:
            limits["seconds"] = 0.3
            parser.process.send_signal(fault)
        return ask(parser, *arguments, **limits)

    monkeypatch.setattr(sandbox.Child, "ask", faulty)
    records = read("a.zip", zipped({f"{word}.docx": docx(paragraph(word)) for word in ("Ann", "Bo", "Cy")}))
    assert contents(records) == ["Ann", DipmarkError, "Cy"] and "reader crashed" in errors(records)[0]


@pytest.mark.slow
def test_reading_opens_no_network_connection_and_writes_no_file(tmp_path):
    page = tmp_path / "page.html"
    page.write_text(
        '<html><p>Words</p><img src="http://127.0.0.1:9/a.png"><link href="http://127.0.0.1:9/a.css">'
    )
    script = (
        "import pathlib, sys; from dipmark_vllm.reading.reader import Reader\n"
        "print(sum(1 for name in sys.argv[1:] for _ in Reader().read(pathlib.Path(name))))"
    )
    trace = tmp_path / "trace"
    tracer = [program("strace"), "-f", "-o", trace, "-e", "trace=connect,sendto,openat,creat,mkdir"]
    files = [page, *JOURNEYS.glob("*.*")]
    done = subprocess.run(
        [*tracer, sys.executable, "-c", script, *files],
        capture_output=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    calls = trace.read_text().splitlines()
    assert int(done.stdout) >= len(files) and any("xberg" in call for call in calls)
    assert [call for call in calls if "AF_INET" in call or "O_CREAT" in call or "mkdir(" in call] == []


@pytest.mark.slow
def test_a_pdf_keeps_its_score_and_an_empty_page_is_told(detector):
    source = "".join(f"<p>{html.escape(textwrap.fill(part, 60))}</p>" for part in MARKED.split("\n\n"))
    with browser_page() as page:
        page.set_content(source)
        (record,) = read("a.pdf", page.pdf())
        page.set_content(
            f'{source}<div style="break-before: page; height: 5cm; background: #000; border: 1px solid">'
        )
        (with_drawing,) = read("a.pdf", page.pdf())
        page.set_content("")
        assert "OCR" in errors(read("scan.pdf", page.pdf()))[0]
    assert detector.detect(record.text).z_score > 0.95 * detector.detect(MARKED).z_score
    assert not record.text.warnings and "1 page (2)" in with_drawing.text.warnings[0]
