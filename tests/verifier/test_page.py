"""The page in Chromium, behind nginx with TLS and a path prefix."""

import csv
import io
import shutil

import pytest
from playwright.sync_api import expect

from benchmarks.processes import verifier
from dipmark_vllm.keys import holders
from tests.samples import HUMAN, JOURNEYS, browser_page
from tests.support import wait_for
from tests.verifier.browser import assert_accessible
from tests.verifier.proxy import tls_proxy

pytestmark = pytest.mark.slow

MARKED = (JOURNEYS / "clean" / "s3.txt").read_text("utf-8")
ARABIC = "هذه فقرة عربية كتبها إنسان، وهي تُقرأ من اليمين إلى اليسار."


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    config = shutil.copy(JOURNEYS / "key.toml", folder)
    expect.set_options(timeout=60_000)
    with (
        verifier(config, DIPMARK_API_KEY="right") as service,
        tls_proxy(folder, service.url) as url,
        browser_page(ignore_https_errors=True) as page,
    ):
        yield page, url


@pytest.fixture
def page(site):
    page, url = site
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(url)
    page.get_by_label("API key").fill("right")
    yield page
    assert all(each.startswith((url, "data:")) for each in requested)


def check(page, text):
    page.get_by_label("Paste the text").fill(text)
    page.get_by_role("button", name="Check").click()


def download(page, name):
    with page.expect_download() as event:
        page.get_by_role("link", name=name).click()
    return event.value.path()


def test_a_marked_reply_is_told_in_plain_words_and_never_outlives_its_text(page):
    assert_accessible(page)
    check(page, MARKED)
    expect(page.get_by_role("status")).to_have_text("Done: Watermark found.")
    shown = page.locator("section").inner_text()
    assert "fewer than 1 in a trillion" in shown and "not proof of misconduct" in shown
    assert "p = " not in shown and "UTC" in shown
    assert_accessible(page)

    page.get_by_label("Paste the text").fill(HUMAN)
    assert page.locator("section").count() == 0 and not page.get_by_role("status").inner_text()


def test_a_short_text_is_told_how_much_is_needed(page):
    check(page, "Hi")
    expect(page.locator("section")).to_contain_text("Too short to tell")
    assert "words" in page.locator("section").inner_text()
    assert "0 of 0" not in page.locator("section").text_content()


def test_a_passage_is_quoted_under_the_verdict_on_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 568})
    text = f"<img src=x onerror=alert(1)> {HUMAN}\n\n{ARABIC}\n\n{MARKED}\n\n{HUMAN[:2000]}"
    check(page, text)
    expect(page.get_by_role("heading", name="Watermark found in part")).to_be_in_viewport()
    assert "% of the text" in page.locator("section").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    page.get_by_role("link", name="Show passage 1").click()
    expect(page.locator("mark")).to_be_in_viewport()
    passage = page.locator("mark").text_content()
    start = text.index(passage)
    assert MARKED[300:-300] in passage and not text[start - 1].isalpha()
    assert page.locator(".text").text_content() == text and page.locator("img").count() == 0
    assert page.locator(".text").evaluate("text => getComputedStyle(text).unicodeBidi") == "plaintext"
    assert_accessible(page)


def test_a_class_of_files_is_summed_up_and_exported(page, tmp_path):
    formula = tmp_path / "=SUM(1+1).txt"
    formula.write_text(HUMAN)
    exports = [JOURNEYS / name for name in ("pdf-cover-plus-scan.pdf", "odt.odt", "docx-footnote.docx")]
    page.get_by_label("choose files").set_input_files([formula, *exports])
    expect(page.get_by_role("status")).to_contain_text("2 with a watermark; 1 unread")
    names = page.locator("#summary td:first-child").all_inner_texts()
    assert names == ["odt.odt", "docx-footnote.docx", "pdf-cover-plus-scan.pdf", formula.name]

    rows = list(csv.DictReader(io.StringIO(download(page, "CSV").read_text("utf-8-sig"))))
    assert rows[0]["name"] == f"'{formula.name}" and "OCR" in rows[1]["warnings"]
    assert_accessible(page)


def test_a_dropped_file_is_checked_and_its_signed_result_holds(page, run, tmp_path):
    file = JOURNEYS / "docx-strict.docx"
    make_drop = """bytes => {
        const drop = new DataTransfer();
        drop.items.add(new File([new Uint8Array(bytes)], "essay.docx"));
        return drop;
    }"""
    page.dispatch_event(
        "main", "drop", {"dataTransfer": page.evaluate_handle(make_drop, [*file.read_bytes()])}
    )
    signed = download(page, "Download the signed result")
    (tmp_path / "jwks.json").write_text(page.request.get(f"{page.url}.well-known/jwks.json").text())
    status, out, _ = run("verify", signed, file, "--public-keys", tmp_path / "jwks.json")
    assert status == 0 and "watermarked" in out


def test_each_failure_is_told_and_can_be_retried(page):
    status, retry = page.get_by_role("status"), page.get_by_role("button", name="Try again")
    page.get_by_label("API key").fill("wrong")
    check(page, MARKED)
    expect(status).to_contain_text("API key is missing or wrong")
    assert_accessible(page)

    page.get_by_label("API key").fill("right")
    page.context.set_offline(True)
    retry.click()
    expect(status).to_contain_text("could not be reached")
    page.context.set_offline(False)

    page.route("**/report", lambda _: None, times=1)  # it hangs
    retry.click()
    page.get_by_role("button", name="Cancel").click()
    expect(status).to_contain_text("You cancelled")
    retry.click()
    expect(status).to_have_text("Done: Watermark found.")


def test_an_open_page_asks_for_a_key_once_there_is_an_analyst(site, config_file):
    with verifier(config_file) as service, site[0].context.browser.new_page() as page:
        page.goto(service.url)
        check(page, HUMAN)
        expect(page.get_by_role("status")).to_have_text("Done: No watermark found.")
        expect(page.get_by_label("API key")).to_be_hidden()

        api_key = holders.add_analyst(config_file, "ada", 5)
        wait_for(lambda: service.http.get("/v1/watermark/keys").status_code == 401)
        check(page, HUMAN)
        page.get_by_label("API key").fill(api_key)
        page.get_by_role("button", name="Try again").click()
        expect(page.get_by_role("status")).to_have_text("Done: No watermark found.")
