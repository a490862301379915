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
    expect(page.get_by_role("heading", name="Watermark found in at least part")).to_be_in_viewport()
    assert "% of the text" in page.locator("section").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    page.get_by_role("link", name="Show this strongest sentence").click()
    expect(page.locator("mark").last).to_be_in_viewport()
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


def essays(folder, count):
    folder.mkdir(parents=True)
    files = [folder / f"pupil {number}.txt" for number in range(count)]
    for file in files:
        file.write_text(HUMAN[:1500] if file != files[0] else MARKED, "utf-8")
    return files


def csv_verdicts(page):
    rows = csv.DictReader(io.StringIO(download(page, "CSV").read_text("utf-8-sig")))
    return [row["verdict"] for row in rows]


def test_a_dropped_folder_is_checked_and_typing_does_not_wipe_its_results(page, tmp_path):
    folder = tmp_path / "9b"
    essays(folder / "late", 2)
    for name in (".DS_Store", ".notes"):
        (folder / name).write_text("private")
    browser = page.context.new_cdp_session(page)
    drag = {"x": 300, "y": 100, "data": {"items": [], "files": [str(folder)], "dragOperationsMask": 1}}
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": step, **drag})
    expect(page.get_by_role("status")).to_contain_text("1 with a watermark; 1 unread")

    page.get_by_label("Paste the text").fill("x")
    names = page.locator("#summary td:first-child").all_inner_texts()
    assert [" ".join(name.split()) for name in names] == [
        "pupil 0.txt in late",
        ".notes",
        "pupil 1.txt in late",
    ]


def test_a_file_past_the_stated_limit_gets_advice_where_she_is_looking(page, tmp_path):
    page.set_viewport_size({"width": 320, "height": 480})
    expect(page.locator("form")).to_contain_text("up to 64 MB")
    with (tmp_path / "class.zip").open("wb") as file:
        file.truncate(74_000_000)
    page.get_by_label("choose files").set_input_files(file.name)
    expect(page.get_by_role("status")).to_contain_text("unzip it and drop the folder")
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)


def test_one_failing_file_blocks_no_other_and_is_tried_again_alone(page, tmp_path):
    page.route("**/report", lambda route: route.abort(), times=1)
    page.get_by_label("choose files").set_input_files(essays(tmp_path / "9b", 3))
    expect(page.get_by_role("status")).to_contain_text("Files not checked: 1 of 3")
    assert csv_verdicts(page) == ["error", "not_detected", "not_detected"]
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("status")).to_contain_text("Done")
    assert csv_verdicts(page) == ["watermarked", "not_detected", "not_detected"]
    assert page.locator("#results section").count() == 3


@pytest.mark.parametrize("goes_offline", [False, True])
def test_the_files_that_were_done_before_a_stop_get_a_summary(page, tmp_path, goes_offline):
    files = essays(tmp_path / "9b", 3)
    asked = []

    def hang_after_the_first(route):
        asked.append(route)
        if len(asked) == 1:
            route.continue_()

    page.route("**/report", hang_after_the_first, times=2)
    page.get_by_label("choose files").set_input_files(files)
    wait_for(lambda: "file 2 of 3" in page.get_by_role("status").inner_text() and len(asked) == 2)
    page.context.set_offline(goes_offline)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_contain_text("Files not checked: 2 of 3. You cancelled")
    page.context.set_offline(False)
    assert csv_verdicts(page) == ["watermarked", "error", "error"]


def test_one_result_is_printed_alone(page, tmp_path):
    page.get_by_label("choose files").set_input_files(essays(tmp_path / "9b", 3))
    expect(page.get_by_role("status")).to_contain_text("Done")
    page.evaluate("() => { window.print = () => {}; }")
    page.get_by_role("button", name="Print this result").nth(1).click()
    page.emulate_media(media="print")
    printed = page.locator("section:visible .name").all_inner_texts()
    has_summary = page.locator("#summary").is_visible()
    page.dispatch_event("body", "afterprint")
    afterwards = page.locator("section:visible").count()
    page.emulate_media(media="screen")
    assert (printed, has_summary, afterwards) == (["pupil 1.txt"], False, 4)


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


def test_a_task_sheet_is_told_on_each_result_and_can_be_excluded(page, tmp_path):
    essays = [tmp_path / f"{number}.txt" for number in range(3)]
    for number, essay in enumerate(essays):
        essay.write_text(f"{MARKED}\n\n{HUMAN[3000 * number :][:3000]}", "utf-8")
    page.get_by_label("choose files").set_input_files(essays)
    expect(page.get_by_role("status")).to_contain_text("3 with a watermark")
    expect(page.locator("#results .shared:visible")).to_contain_text(["with 2 other marked texts"] * 3)
    assert_accessible(page)

    page.get_by_label("The text to exclude").fill(MARKED)
    page.get_by_role("button", name="Check").click()
    expect(page.get_by_role("status")).to_contain_text("0 with a watermark")
    expect(page.locator("#results .verdict")).to_contain_text(["outside the excluded text"] * 3)
