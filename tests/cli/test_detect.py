import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dipmark_vllm.cli.main import COMMANDS
from tests.samples import HUMAN, MARKED, browser_page, parsed
from tests.support import MODEL, SECRET, dipmark, write_config
from tests.verifier.browser import assert_accessible

HOSTILE = '</div><script>document.title = "ran"</script><img src=x onerror="document.title = 1">\x1b[2J'


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "essays"
    (folder / "inner").mkdir(parents=True)
    (folder / "a.txt").write_text(f"{HUMAN[:3000]}\n\n{MARKED}\n\n{HUMAN[3000:6000]}{HOSTILE}", "utf-16")
    (folder / "b.bin").write_bytes(b"\x7fELF\0")
    (folder / ".hidden").write_text("skipped")
    lines = [{"id": "\x1b[2J", "text": HUMAN}, {"token_ids": [-1]}, {"token_ids": [1, 2, 3, 4]}]
    (folder / "inner" / "c.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def test_a_batch_goes_on_past_errors_and_its_status_tells(run, folder):
    status, out, err = run("detect", "--json", folder, folder / "missing.txt")
    results = parsed(out)
    assert status == 2
    assert [each.get("verdict") for each in results] == [
        "watermarked",
        None,
        "not_detected",
        None,
        "too_short",
        None,
    ]
    assert results[2]["id"] == "\x1b[2J" and "not a token" in results[3]["error"]
    assert {"p_value", "log10_p", "key_id", "scored_tokens", "green", "trials"} <= results[0].keys()
    assert "tokens" not in results[0]
    assert "Errors: 3" in err and "0.0003 alarms" in err


def test_the_readable_output_says_what_a_verdict_means(run, folder, tmp_path):
    keys = {"new": {"secret": "ab" * 16}, "old": {"retired": True}}
    status, out, _ = run("detect", folder / "a.txt", "--config", write_config(tmp_path / "c.toml", keys))
    words = " ".join(out.split())
    assert status == 0
    for phrase in (
        "Watermark found",
        "key old, which is retired",
        "Marked: characters",
        "not proof of misconduct",
    ):
        assert phrase in words
    assert "does not show that a person wrote" in words and "\x1b" not in out


@pytest.mark.slow
def test_paper_keys_and_token_colours(run, folder, tmp_path):
    paper = write_config(tmp_path / "c.toml", {"main": {"scheme": "paper"}})
    _, out, _ = run("detect", folder, "--config", paper, "--show-tokens")
    assert "Φ is" in out and "KL bound" in out and "\x1b[32m" in out
    assert "\x1b[2J" not in out


@pytest.mark.slow
def test_a_report_neither_shows_the_key_nor_overwrites_an_input(run, config, folder, tmp_path):
    inside = shutil.copy(config, folder / "key.toml")
    run("detect", folder, "--config", inside, "--html", tmp_path / "report.html")
    assert SECRET not in (tmp_path / "report.html").read_text("utf-8")
    for target in (Path(inside), folder / "a.txt"):
        before = target.read_bytes()
        status, _, err = run("detect", folder, "--config", inside, "--html", target)
        assert (status, target.read_bytes()) == (2, before) and "overwrite" in err


@pytest.mark.slow
def test_a_report_overwrites_neither_a_config_under_home_nor_its_secret(run, folder, tmp_path, monkeypatch):
    config, secret = tmp_path / "key.toml", tmp_path / "key.secret"
    assert (
        dipmark("keygen", "--tokenizer", MODEL, "--config", config, "--secret-file", secret).returncode == 0
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    for target in (config, secret):
        before = target.read_bytes()
        status, _, err = run("detect", folder, "--config", "~/key.toml", "--html", target)
        assert (status, target.read_bytes()) == (2, before) and "overwrite" in err


@pytest.mark.slow
def test_the_report_in_a_browser(run, folder, tmp_path):
    plain, coloured = tmp_path / "plain.html", tmp_path / "coloured.html"
    run("detect", folder, "--html", plain)
    run("detect", folder / "a.txt", "--html", coloured, "--show-tokens")
    with browser_page() as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        for report in (coloured, plain):
            page.goto(report.as_uri())
            assert page.locator(".text").first.text_content() == (folder / "a.txt").read_text("utf-16")
            assert (page.locator(".green").count() > 0) == (report == coloured)
        assert requested == [coloured.as_uri(), plain.as_uri()] and page.title() == "Watermark report"
        assert page.locator("section h2").first.inner_text() == "5 texts"  # the summary comes first
        listed = page.locator("#summary tbody .verdict").all_inner_texts()
        assert listed[:3] == ["Watermark found in at least part of this text", *["Could not be checked"] * 2]
        assert "0.0003 alarms" in page.locator("#summary").inner_text()
        page.locator("#summary tbody a").first.click()
        assert page.locator(":target .name").inner_text().endswith("a.txt")
        assert_accessible(page)
        assert MARKED[150:-150] in page.locator("mark").text_content()
        assert page.locator("polyline").count() == 2


def test_a_report_replaces_only_an_earlier_report(run, tmp_path):
    """As in `--html *.docx`, where the first essay is not even among the inputs."""
    first, second, report = tmp_path / "a.docx", tmp_path / "b.txt", tmp_path / "r.html"
    first.write_text("An essay.")
    second.write_text(MARKED)
    status, out, err = run("detect", "--html", first, second)
    assert (status, out, first.read_text()) == (2, "", "An essay.") and "not an earlier report" in err
    assert [run("detect", "--html", report, second)[0] for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_a_folder_is_swept_without_our_own_outputs(config, tmp_path):
    (tmp_path / "a.txt").write_text(MARKED)
    command = [
        sys.executable,
        "-m",
        "dipmark_vllm",
        "detect",
        "--config",
        config,
        "--json",
        ".",
        "--html",
        "r.html",
    ]
    for name in ("first.jsonl", "second.jsonl"):
        with (tmp_path / name).open("w") as output:
            done = subprocess.run(
                command, cwd=tmp_path, stdout=output, stderr=subprocess.PIPE, text=True, timeout=60
            )
        assert done.returncode == 0, done.stderr
        assert [each["source"] for each in parsed((tmp_path / name).read_text())] == ["a.txt"]
    assert "skipped r.html: it is an earlier report" in done.stderr


def test_no_secret_reaches_a_report_however_its_file_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    essays = tmp_path / "essays"
    essays.mkdir()
    (essays / "k.secret").write_text(SECRET)
    (essays / "a.txt").write_text(MARKED)
    config = write_config(tmp_path / "c.toml")
    config.write_text(config.read_text().replace(f'secret = "{SECRET}"', 'secret_file = "~/essays/k.secret"'))
    report = tmp_path / "r.html"
    assert run("detect", essays, "--config", config, "--html", report)[0] == 0
    assert SECRET not in report.read_text("utf-8")
    write_config(essays / "someone-elses.toml")
    assert run("detect", *essays.iterdir(), "--config", config, "--html", report)[0] == 2
    assert SECRET not in report.read_text("utf-8")
    assert run("detect", essays / "a.txt", "--config", config, "--html", essays / "k.secret")[0] == 2
    assert (essays / "k.secret").read_text() == SECRET


@pytest.mark.slow
@pytest.mark.parametrize("accident", ["Ctrl-C", "closed pipe", "full output", "full disk"])
def test_an_accident_leaves_the_earlier_report_and_no_traceback(run, config, tmp_path, accident):
    texts, report = tmp_path / "texts.jsonl", tmp_path / "r.html"
    texts.write_text(json.dumps({"text": MARKED}))
    run("detect", texts, "--html", report)
    before = report.read_bytes()
    texts.write_text(f"{json.dumps({'text': MARKED})}\n" * 1500)
    command = [
        sys.executable,
        "-B",
        "-m",
        "dipmark_vllm",
        "detect",
        "--config",
        config,
        texts,
        "--html",
        report,
    ]

    def prepare():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if accident == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        if accident == "full output":
            os.dup2(os.open("/dev/full", os.O_WRONLY), 1)

    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, preexec_fn=prepare) as process:
        process.stdout.readline()
        if accident == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        if accident == "closed pipe":
            process.stdout.close()
        else:
            process.stdout.read()
        assert process.wait() != 0 and "Traceback" not in process.stderr.read()
    assert report.read_bytes() == before and not list(tmp_path.glob(".r.html*"))


def test_an_undetected_verdict_by_count_says_once_that_a_model_needs_less(run, folder):
    assert run("detect", folder / "inner")[1].count("--with-model") == 1
    assert "--with-model" not in run("detect", folder / "a.txt")[1]


def test_the_version_and_every_commands_help(run):
    assert run("--version")[1].startswith("dipmark-vllm 0.")
    for command in COMMANDS:
        status, out, _ = run(command, "--help")
        assert status == 0 and not re.search(r"<(bool|str|int|float|path|list)\b", out), out
