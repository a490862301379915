"""E-mails and mailboxes, and the rule for quoted text."""

import html
from email.message import EmailMessage

import pytest

from tests.reading.support import errors, read

OWN = "No thank you, I am busy that week."
THEIRS = "Would you come and speak to our club about the birds of the salt marsh, some evening in May?"
PAGE = "Here are quite different words, which only one form of this message has, and enough of them too."


def labelled(records):
    return [(record.label().get("part"), record.text.content.strip()) for record in records]


def mail(text, subtype="plain", sender="ann@example.org", **options):
    message = EmailMessage()
    message["From"] = sender
    message.set_content(text, subtype=subtype, **options)
    return message


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.csv", "a.eml"])
def test_quoted_lines_are_a_part_wherever_they_are(name):
    text = f"On Mon, 4 Jan 2027 at 7:05 PM Ben Ode wrote:\n> {THEIRS}\n\n{OWN}\n"
    saved = {"a.csv": f'text\n"{text}"', "a.eml": mail(text).as_bytes()}.get(name, text)
    (_, own), quotation = labelled(read(name, saved))
    assert own.endswith(OWN) and THEIRS not in own
    assert quotation == ("quotation from Ben Ode", THEIRS)


@pytest.mark.parametrize("cell", [f"&gt; {THEIRS}\n\n{OWN}", f"<blockquote>{THEIRS}</blockquote>{OWN}"])
def test_a_forums_own_ways_of_quoting(cell):
    assert labelled(read("a.csv", f'text\n"{cell}"')) == [(None, OWN), ("quotation", THEIRS)]


@pytest.mark.parametrize("text", [f"> {THEIRS}\n>\n> {OWN}", f"Ben wrote:\n> {THEIRS}", f"{OWN}\n>50% came."])
def test_a_text_that_is_wholly_quoted_or_not_at_all_is_the_body(text):
    assert labelled(read("a.txt", text)) == [(None, text)]


@pytest.mark.parametrize("subtype", ["plain", "html"])
@pytest.mark.parametrize(
    "heading",
    [
        "From: Ben <ben@example.org>\nSent: Monday\nTo: Ann\nSubject: Birds",
        "Von: Ben <ben@example.org>\nGesendet: Montag\nAn: Ann",
        "On Monday, Ben <ben@example.org> wrote:",
    ],
)
def test_an_earlier_message_without_marks_is_a_quotation(heading, subtype):
    text = f"{OWN}\n\n{heading}\n\n{THEIRS}"
    if subtype == "html":
        text = "<p>" + html.escape(text).replace("\n\n", "</p><p>").replace("\n", "<br>")
    own, (part, quoted) = labelled(read("a.eml", mail(text, subtype).as_bytes()))
    assert (own, part) == ((None, OWN), "quotation from ben@example.org") and quoted.endswith(THEIRS)


def test_flowed_lines_are_joined_inside_quotations_too():
    text = f"{OWN[:13]} \n{OWN[14:]}\n> {THEIRS[:14]} \n> {THEIRS[15:]}\n"
    records = read("a.eml", mail(text, params={"format": "flowed"}).as_bytes())
    assert labelled(records) == [(None, OWN), ("quotation", THEIRS)]


def test_words_in_only_one_form_of_the_body_are_checked_and_told():
    message = mail(THEIRS)
    message.add_alternative(f"<p>{PAGE}</p>", subtype="html")
    records = read("a.eml", message.as_bytes())
    assert labelled(records) == [(None, PAGE), ("other text", THEIRS)] and records[0].text.warnings


def test_an_invitations_description_is_unfolded():
    escaped = THEIRS.replace(",", "\\,")
    event = f"BEGIN:VCALENDAR\nUID:1\nDESCRIPTION;LANGUAGE=en:{escaped[:42]}\n {escaped[42:]}\nEND:VCALENDAR"
    message = mail(OWN)
    message.add_alternative(event, subtype="calendar")
    assert labelled(read("a.eml", message.as_bytes())) == [(None, OWN), (None, THEIRS)]


def test_a_logo_is_no_error_and_a_screenshot_is_told():
    for size, warnings in [(100, 0), (50_000, 1)]:
        message = mail(f"<p>{OWN}</p>", "html")
        message.add_related(b"\x89PNG\r\n\x1a\n" + bytes(size), "image", "png", cid="<a>")
        (record,) = read("a.eml", message.as_bytes())
        assert len(record.text.warnings) == warnings


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("escape", ["", ">"])
def test_each_message_of_a_mailbox_has_its_own_sender(line_end, escape):
    letters = [mail(f"{OWN}\n\n{escape}From here on it rains."), mail(THEIRS, sender="ben@example.org")]
    box = b"\n".join(b"From - Mon Jan  4 10:00:00 2027\n" + letter.as_bytes() for letter in letters)
    records = read("Inbox", box.replace(b"\n", line_end))
    assert [(each.source, each.fields["from"], each.text.content.split()) for each in records] == [
        ("Inbox/message 1", "ann@example.org", f"{OWN} From here on it rains.".split()),
        ("Inbox/message 2", "ben@example.org", THEIRS.split()),
    ]


def test_a_secret_is_not_read_from_an_email():
    assert "secret" in errors(read("a.eml", mail(f'secret = "{"5a" * 16}"').as_bytes()))[0]


def test_an_attachment_is_decoded_as_its_header_says():
    message = mail(OWN)
    message.add_attachment("Zażółć", charset="cp1250", filename="a.txt")
    assert labelled(read("a.eml", message.as_bytes()))[1] == (None, "Zażółć")


def test_a_sender_is_one_group_under_any_name():
    senders = ["Ben <Ben@example.org>", "ben@example.org", '"Hale, Ben" <ben@example.org>']
    records = [read("a.eml", mail(OWN, sender=sender).as_bytes())[0] for sender in senders]
    assert {record.fields["from"] for record in records} == {"ben@example.org"}
