import base64
import json
import re
import textwrap
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dipmark_vllm.audit.fingerprints import Fingerprinter
from dipmark_vllm.audit.lines import Logs
from dipmark_vllm.audit.log import AuditLog, AuditRecord
from dipmark_vllm.audit.runs import _FOLDING, _LIST_NUMBER, WINDOW, letters_of
from dipmark_vllm.audit.search import MOST_REPLIES, SHORTEST_MATCH, Search
from tests.samples import DATA, HUMAN, MARKED, parsed

SECRET = bytes(range(16))
FINGERPRINTER = Fingerprinter(SECRET)
MARKDOWN = """## Before you leave

1. **Water the café's ferns** twice, because the heating dries them out within a day.
2. Leave the key with _Mrs. Okafor_, who is home after 6 on weekdays.
3. Turn the `boiler` down to 14 degrees, and close the skylight above the stairs.
"""
DISCLAIMER = (
    "This answer was prepared by the Acme assistant for general information only, and is no substitute "
    "for the advice of a qualified professional who knows your circumstances."
)


def prose(seed, words=80):
    return " ".join(np.random.default_rng(seed).choice(re.findall("[a-z]+", HUMAN), words))


def write_log(log, replies, fingerprinter=FINGERPRINTER):
    fields = fingerprinter.sealed(replies)
    common = 0, "acme", "model", "opted_out", "requested", None, 100, None, False, "client"
    times = (f"2027-01-04T{number // 60 % 24:02}:{number % 60:02}:00.000Z" for number in range(len(replies)))
    AuditLog(log).append(
        [AuditRecord(time, f"r{number}", *common, fields[number]) for number, time in enumerate(times)]
    )
    return log


def found(log, *texts):
    search = Search(FINGERPRINTER, texts)
    search.read(Logs([log]))
    return [[match.line["request_id"] for match in finding.matches] for finding in search.findings()]


@pytest.fixture
def find(tmp_path, run):
    (tmp_path / "secret").write_text(SECRET.hex())

    def find(log, text, *options):
        (tmp_path / "reply.txt").write_text(text, "utf-8")
        return run(
            "audit", log, "--find", tmp_path / "reply.txt", "--audit-secret", tmp_path / "secret", *options
        )

    return find


def test_a_match_names_its_request_and_says_what_it_shows(tmp_path, find):
    log = write_log(tmp_path / "log", [prose(0), "", MARKDOWN, "Yes."])
    status, out, _ = find(log, MARKDOWN)
    assert status == 0 and "100% 2027-01-04T00:02:00.000Z r2 acme opted_out" in " ".join(out.split())
    assert "who first wrote them" in out
    assert "No reply in these logs matches" in find(log, prose(1))[1]
    assert "too short" in find(log, "Yes.")[1]


def test_lost_markdown_and_rewrapping_cost_nothing_and_a_changed_figure_shows(tmp_path, find):
    log = write_log(tmp_path / "log", [MARKDOWN])
    plain = re.sub(r"[#*_`]|\d\. ", "", MARKDOWN).replace("fé's f", "fe\u0301\u2019s f")
    texts = [textwrap.fill(plain, 30).replace("heating", "heat-\ning").upper(), MARKDOWN.replace("14", "24")]
    whole, changed = (parsed(find(log, text, "--json")[1])[0]["matches"][0]["share"] for text in texts)
    assert whole == 1 > changed


@given(st.text(st.characters(max_codepoint=300) | st.characters()))
@example("".join(map(chr, range(0x3100))) + "\ud83d \ude00")
def test_letters_are_folded_one_by_one_as_in_stored_logs(text):
    assert letters_of(text) == _LIST_NUMBER.sub("", text).translate(_FOLDING)


@pytest.mark.slow
def test_every_excerpt_of_the_stated_length_is_found(tmp_path):
    replies = [letters_of(prose(seed, 150)) for seed in range(5)]
    log, length = write_log(tmp_path / "log", replies), SHORTEST_MATCH + 2 * (WINDOW - 1)
    assert length <= 120  # as the manual says
    for number, reply in enumerate(replies):
        excerpts = [f"{prose(9, 5)} {reply[at : at + length]}" for at in range(len(reply) - length + 1)]
        assert found(log, *excerpts) == [[f"r{number}"]] * len(excerpts)


def test_two_sentences_of_chinese_are_found(tmp_path):
    sentences = [
        "灯塔的看守人每天傍晚都会沿着石阶走到海边查看潮水。",
        "有一天他在礁石之间发现了一只装着旧地图的玻璃瓶。",
    ]
    log = write_log(tmp_path / "log", ["很久以前北方有一座小岛。" + "".join(sentences) + "他决定出海。"])
    assert found(log, "\n".join(sentences)) == [["r0"]]


def test_a_short_stock_phrase_matches_nothing_even_in_a_log_of_one_reply(tmp_path):
    phrase = "I hope this helps! Let me know if you have any other questions."
    assert found(write_log(tmp_path / "log", [f"{prose(0)} {phrase}"]), f"{prose(1)} {phrase}") == [[]]


@pytest.mark.parametrize("replies", [MOST_REPLIES + 1, 12, 300])
def test_a_tenants_disclaimer_names_no_request_and_hides_none(tmp_path, find, replies):
    texts = [f"{prose(seed)} {DISCLAIMER} {prose(seed + 1000)}" for seed in range(replies)]
    log = write_log(tmp_path / "log", texts)
    assert found(log, DISCLAIMER, f"{prose(999)} {DISCLAIMER}", texts[3]) == [[], [], ["r3"]]
    stock = parsed(find(log, DISCLAIMER, "--json")[1])[0]["stock"]
    assert (stock["replies"], stock["first"]) == (replies, "2027-01-04T00:00:00.000Z")
    assert " r0 " in find(log, DISCLAIMER, "--until", "2027-01-04T00:01")[1]


def test_a_reply_that_repeats_itself_is_not_stock_and_an_echo_comes_after_its_source(tmp_path):
    log = write_log(tmp_path / "log", [MARKDOWN, MARKDOWN * 20])
    assert found(log, MARKDOWN) == [["r0", "r1"]]


def test_the_log_alone_does_not_show_that_two_replies_are_the_same(tmp_path):
    lines = write_log(tmp_path / "log", [MARKED, MARKED]).read_text().splitlines()
    fields = [base64.b64decode(json.loads(line)["fingerprints"]) for line in lines]
    first, second = ({field[at : at + 5] for at in range(5, len(field), 5)} for field in fields)
    assert len(first) > 20 and first.isdisjoint(second)
    values, (half, _) = FINGERPRINTER.opened(fields)  # the control: with the secret, it shows
    assert values[:half].tolist() == values[half:].tolist()


def test_lines_that_could_not_be_searched_are_never_passed_over_in_silence(tmp_path, find):
    log = tmp_path / "log"
    log.write_bytes((DATA / "audit" / "0.2.0.jsonl").read_bytes())
    write_log(log, [MARKDOWN], Fingerprinter(bytes(16)))
    status, _, err = find(log, MARKDOWN)
    assert status == 2 and "3 lines written without" in err and "1 line fingerprinted under another" in err
    status, out, _ = find(write_log(log, [prose(0)]), MARKDOWN, "--json")
    assert (status, parsed(out)[0]["matches"], len(parsed(out)[0]["warnings"])) == (0, [], 2)


def test_stored_fingerprints_are_still_found():
    assert found(DATA / "audit" / "0.3.0.jsonl", MARKED, MARKED[200:400]) == [["chatcmpl-1"]] * 2


def test_memory_does_not_grow_with_a_log_in_which_every_line_matches(tmp_path):
    lines = write_log(tmp_path / "one", [prose(0, 300)]).read_bytes()

    def peak(copies):
        (tmp_path / "log").write_bytes(lines * copies)
        tracemalloc.start()
        try:
            assert found(tmp_path / "log", prose(0, 300)) == [[]]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.2 * peak(2000)


def test_the_secret_is_private_and_is_never_replaced(tmp_path, run):
    secret = tmp_path / "secret"
    made, again = (Fingerprinter.load_or_create(secret).of_every_run("a" * 50) for _ in range(2))
    assert made.tolist() == again.tolist() and secret.stat().st_mode & 0o777 == 0o600
    secret.write_text("0123")
    options = ["--audit-fingerprints", "--audit-secret", secret]
    assert "32 hexadecimal digits" in run("serve", "--audit-log", tmp_path / "log", *options)[2]
    assert "goes with --audit-log" in run("serve", *options)[2]
