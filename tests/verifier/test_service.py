import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from benchmarks.detection import verifier
from dipmark_vllm import Detector
from dipmark_vllm.verifier import service
from tests.samples import HUMAN, MARKED, browser_page, parsed

DETECT = "/v1/watermark/detect"


def client_of(app):
    return TestClient(app, "http://127.0.0.1")


@pytest.fixture
def client(detector):
    with client_of(service.verifier_app(detector)) as client:
        yield client


def test_one_text_and_a_batch_on_any_app(detector):
    app = FastAPI()
    app.include_router(service.detection_router(detector))
    client = client_of(app)
    assert client.post(DETECT, json={"text": MARKED}).json() == detector.detect(MARKED).to_dict()
    results = client.post(DETECT, json={"texts": [HUMAN, [-1], [1, 2]]}).json()["results"]
    assert [result.get("verdict") for result in results] == ["not_detected", None, "too_short"]
    assert "token_ids" in str(client.get("/openapi.json").json()["paths"][DETECT])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"{}", "exactly one"),
        (b'{"text": "a", "texts": []}', "exactly one"),
        (b'{"text": 1}', "text"),
        (b'{"txet": "a"}', "txet"),
        (b'{"token_ids": [1.5]}', "not a token"),
    ],
)
def test_bad_input_names_its_cause(client, body, cause):
    response = client.post(DETECT, content=body)
    assert response.status_code == 400 and cause in response.json()["detail"]


def test_size_limits_answer_413(client, monkeypatch):
    assert client.post(DETECT, json={"texts": [""] * (service.MAX_TEXTS + 1)}).status_code == 413
    assert client.post(DETECT, json={"text": "a" * (service.MAX_LENGTH + 1)}).status_code == 413
    monkeypatch.setattr(service, "MAX_BODY_BYTES", 1000)
    assert client.post(DETECT, json={"text": HUMAN}).status_code == 413
    assert client.post(DETECT, content=iter([b" " * 600] * 2)).status_code == 413  # with no Content-Length


def test_only_the_operator_turns_on_per_token_evidence(client, detector):
    query = {"text": MARKED, "detail": "tokens"}
    for path in (DETECT, "/v1/watermark/report"):
        assert client.post(path, json=query).status_code == 403
    assert (
        client_of(service.verifier_app(detector, allow_tokens=True)).post(DETECT, json=query).json()["tokens"]
    )


def test_access(client, detector, run):
    assert client.post(DETECT, json={"text": "a"}, headers={"Host": "rebound.example"}).status_code == 403
    guarded = client_of(service.verifier_app(detector, "right"))
    headers = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer right"}]
    assert [guarded.post(DETECT, json={"text": "a"}, headers=each).status_code for each in headers] == [
        401,
        401,
        200,
    ]
    status, _, err = run("verifier", "--host", "0.0.0.0")
    assert status == 2 and "DIPMARK_API_KEY" in err


def test_large_texts_never_block_a_small_one(client, monkeypatch):
    started, small_answered, detect = threading.Event(), threading.Event(), Detector.detect

    def held_while_large(self, text, detail):
        if len(text) > 1 << 20:
            started.set()
            assert small_answered.wait(60)
        return detect(self, text[:2000], detail)

    monkeypatch.setattr(Detector, "detect", held_while_large)
    with ThreadPoolExecutor(6) as pool:
        large = [pool.submit(client.post, DETECT, json={"text": "a " * 600_000}) for _ in range(6)]
        assert started.wait(60)
        assert client.post(DETECT, json={"text": MARKED}).json()["verdict"] == "watermarked"
        small_answered.set()
        assert [future.result().status_code for future in large] == [200] * 6


@pytest.fixture(scope="module")
def url(config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIPMARK_CONFIG", str(config))
        patch.setenv("DIPMARK_API_KEY", "right")
        with verifier() as http:
            yield str(http.base_url)


@pytest.mark.slow
def test_detect_through_a_verifier_gives_the_local_result(url, run, tmp_path, monkeypatch):
    files = {"a.txt": HUMAN + MARKED, "b.txt": "", "c.jsonl": '{"token_ids": [-1]}\n{"text": "\\ud800 odd"}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    arguments = ["detect", "--json", *(tmp_path / name for name in files), "--html", tmp_path / "r.html"]
    status, _, err = run(*arguments, "--server", url)
    assert status == 2 and "DIPMARK_API_KEY" in err
    monkeypatch.setenv("DIPMARK_API_KEY", "right")
    remote, page = run(*arguments, "--server", url), (tmp_path / "r.html").read_bytes()
    assert remote == run(*arguments) and page == (tmp_path / "r.html").read_bytes()
    assert parsed(remote[1])[0]["verdict"] == "watermarked"


@pytest.mark.slow
def test_the_page_in_a_browser(url):
    from playwright.sync_api import expect

    text = f"<img src=x onerror=alert(1)> {HUMAN[:2000]}\n\n{MARKED}"
    with browser_page() as page:
        page.goto(url)
        page.get_by_label("Paste the text").fill(text)
        for key, shown in (("wrong", "API key is missing or wrong"), ("right", "Watermark found")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button").click()
            expect(page.locator("main")).to_contain_text(shown, timeout=60_000)
        assert page.locator(".text").text_content() == text
        assert MARKED[150:-150] in page.locator("mark").text_content()
        assert page.locator("img, #tokens").count() == 0
