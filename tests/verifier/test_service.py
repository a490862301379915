"""The verifier's routes, and who may use them."""

import math
import socket

import httpx
import pytest

from benchmarks.processes import verifier
from dipmark_vllm.detect.texts import MAX_LENGTH
from dipmark_vllm.keys.edits import add_keys
from dipmark_vllm.reading.reader import Reader
from dipmark_vllm.verifier import intake, queries
from dipmark_vllm.verifier.analysts import Door
from dipmark_vllm.verifier.paths import DETECT, KEYS, PLAIN_DETECT, REPORT
from tests.samples import HUMAN, JOURNEYS, MARKED, parsed
from tests.support import wait_for
from tests.verifier.running import bearer, client_for


@pytest.fixture(scope="module")
def client(config):
    with client_for(config) as client:
        yield client


def test_one_text_and_a_batch(client, detector):
    assert client.post(DETECT, json={"text": MARKED}).json() == detector.detect(MARKED).to_dict()
    results = client.post(DETECT, json={"texts": [HUMAN, [-1], [1, 2]]}).json()["results"]
    assert [result.get("verdict") for result in results] == ["not_detected", None, "too_short"]
    assert "token_ids" in str(client.get("/openapi.json").json()["paths"][DETECT])


@pytest.mark.parametrize(
    ("text", "verdict"), [(MARKED, "watermarked"), (HUMAN, "not_detected"), ("", "too_short")], ids=range(3)
)
def test_a_client_of_vllms_example_detector_gets_its_fields(client, detector, text, verdict):
    answer = client.post(PLAIN_DETECT, json={"text": text, "ignored": 1}).json()
    own = detector.detect(text)
    theirs = {"score": own.z_score, "num_scored_tokens": own.scored_tokens}
    assert answer == {**own.to_dict(), **theirs, "is_watermarked": verdict == "watermarked"}
    assert answer["verdict"] == verdict and math.isfinite(answer["score"])


@pytest.mark.parametrize("body", [b"{", b"[]", b"{}", b'{"text": null}', b'{"texts": ["a"]}'])
def test_the_plain_route_refuses_anything_but_one_text(client, body):
    assert client.post(PLAIN_DETECT, content=body).status_code == 400


@pytest.mark.slow
def test_the_server_answers_with_every_field_of_vllms_own_detector(server):
    from vllm.v1.watermarking.detector import WatermarkDetection

    answer = httpx.post(server.url + PLAIN_DETECT, json={"text": "A few words."}, timeout=300).json()
    types = WatermarkDetection.__annotations__
    assert {name: type(answer[name]) for name in types} == types


def test_each_uploaded_file_gets_its_own_result(client):
    files = {"marked.txt": MARKED.encode(), "broken.docx": b"PK\x03\x04broken", "human.txt": HUMAN.encode()}
    results = client.post(DETECT, files=[("file", each) for each in files.items()]).json()["results"]
    assert [(result["source"], result.get("verdict")) for result in results] == [
        ("marked.txt", "watermarked"),
        ("broken.docx", None),
        ("human.txt", "not_detected"),
    ]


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
    assert client.post(DETECT, json={"texts": [""] * (queries.MAX_TEXTS + 1)}).status_code == 413
    assert client.post(DETECT, json={"text": "a" * (MAX_LENGTH + 1)}).status_code == 413
    monkeypatch.setattr(intake, "MAX_BODY_BYTES", 1000)
    assert client.post(DETECT, json={"text": HUMAN}).status_code == 413
    assert client.post(DETECT, content=iter([b" " * 600] * 2)).status_code == 413  # with no Content-Length


def test_the_verifiers_own_process_reads_no_upload(client, monkeypatch):
    monkeypatch.setattr(Reader, "read_bytes", lambda *_: pytest.fail("it was read here"))
    (result,) = client.post(DETECT, files={"file": ("a.json", b'{"text": "Hi"}')}).json()["results"]
    assert result["verdict"] == "too_short"


def test_a_verifier_that_is_not_running_is_told_in_plain_words(run):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        status, _, err = run("detect", "--server", url, JOURNEYS / "clean" / "s3.txt")
    assert status == 2 and "that the server is running" in err and "Errno" not in err


def test_only_the_operator_turns_on_per_token_evidence(client, config):
    query = {"text": MARKED, "detail": "tokens"}
    for path in (DETECT, REPORT):
        assert client.post(path, json=query).status_code == 403
    assert client_for(config, allow_tokens=True).post(DETECT, json=query).json()["tokens"]


def test_access(client, config, run):
    assert client.post(DETECT, json={"text": "a"}, headers={"Host": "rebound.example"}).status_code == 403
    guarded = client_for(config, Door("127.0.0.1", ["right"]))
    headers = [{}, bearer("wrong"), bearer("right")]
    statuses = [guarded.post(DETECT, json={"text": "a"}, headers=each).status_code for each in headers]
    assert statuses == [401, 401, 200]
    status, _, err = run("verifier", "--host", "0.0.0.0")
    assert status == 2 and "DIPMARK_API_KEY" in err


@pytest.mark.parametrize(("host", "status"), [("127.0.0.1", 200), ("0.0.0.0", 401)])
def test_a_chat_clients_key_opens_the_detector_on_loopback_only(config, host, status):
    client = client_for(config, Door(host, ["shared"], local_keys=["chat"]))
    assert client.post(DETECT, json={"text": "a"}, headers=bearer("chat")).status_code == status


@pytest.mark.slow
def test_a_running_verifier_follows_its_config_and_logs_who_asked(config_file, run):
    api_key = run("analysts", "add", "ada", "--config", config_file)[1].strip()
    assert api_key not in config_file.read_text()
    with verifier(config_file, DIPMARK_API_KEY="shared") as service:

        def ask(api_key):
            return service.http.post(DETECT, json={"text": MARKED}, headers=bearer(api_key))

        assert ask(api_key).json()["verdict"] == "watermarked"
        (new_key,) = add_keys(config_file, activate=True)
        run("analysts", "revoke", "ada", "--config", config_file)
        wait_for(lambda: ask(api_key).status_code == 401)
        wait_for(lambda: new_key in service.http.get(KEYS, headers=bearer("shared")).json()["keys"])

        config_file.write_text("broken")
        wait_for(lambda: "dipmark_config_broken 1" in service.http.get("/metrics").text)
        assert ask("shared").json()["verdict"] == "watermarked"
        log = service.log.read_text()
    assert "analyst=ada" in log and api_key not in log and MARKED[:30] not in log


@pytest.mark.slow
def test_detect_through_a_verifier_gives_the_local_result(run, tmp_path, monkeypatch):
    config = tmp_path / "key.toml"
    config.write_bytes((JOURNEYS / "key.toml").read_bytes())
    files = {"a.txt": HUMAN, "b.txt": "", "c.jsonl": '{"token_ids": [-1]}\n{"text": "\\ud800 odd"}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    arguments = ["detect", "--json", JOURNEYS / "rtf.rtf", *(tmp_path / name for name in files)]
    with verifier(config, DIPMARK_API_KEY="right") as service:
        status, _, err = run(*arguments, "--server", service.url)
        assert status == 2 and "DIPMARK_API_KEY" in err
        monkeypatch.setenv("DIPMARK_API_KEY", "right")
        remote = run(*arguments, "--server", service.url)
    assert remote == run(*arguments, "--config", config)
    assert parsed(remote[1])[0]["verdict"] == "watermarked"
