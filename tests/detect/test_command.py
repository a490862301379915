import json
import shutil

import pytest

from tests.detect.samples import HUMAN, MARKED, browser_page, parsed
from tests.support import MODEL, SECRET, dipmark, write_config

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
    for target in (inside, folder / "a.txt"):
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
        assert page.locator("h2").all_inner_texts()[:2] == ["Watermark found", "Could not be checked"]
        assert MARKED[150:-150] in page.locator("mark").text_content()
        assert page.locator("polyline").count() == 2
