"""Access follows the config alone, and never goes from closed to open."""

import json
import subprocess
import threading
import urllib.request

import httpx
import pytest
import tomlkit

from benchmarks.processes import verifier
from dipmark_vllm.keys import holders
from dipmark_vllm.verifier import live_detector, state
from dipmark_vllm.verifier.analysts import Door
from dipmark_vllm.verifier.paths import DETECT, KEYS
from tests.samples import HUMAN, MARKED
from tests.support import MODEL, SECRET, program, wait_for
from tests.verifier.proxy import RECIPE, tls_proxy
from tests.verifier.running import FlakyModel, bearer, client_for


def is_broken(client):
    return "dipmark_config_broken 1" in client.get("/metrics").text


def add_key(config, key_id, retire_main=False, **fields):
    document = tomlkit.parse(config.read_text())
    document["keys"][key_id] = {"secret": SECRET[::-1], "tokenizer": MODEL, **fields}
    if retire_main:
        document["active"] = key_id
        document["keys"]["main"]["retired"] = True
    draft = config.with_suffix(".draft")
    draft.write_text(tomlkit.dumps(document))
    draft.replace(config)


@pytest.mark.parametrize("loss", ["cut", "older copy"])
def test_a_config_that_lost_its_analysts_stays_closed(config_file, loss):
    older = config_file.read_text()
    ada = bearer(holders.add_analyst(config_file, "ada", 5))
    client = client_for(config_file)
    config_file.write_text(config_file.read_text().partition("[analysts")[0] if loss == "cut" else older)
    client.verifier.refresh()
    assert [client.get(KEYS, headers=each).status_code for each in ({}, ada)] == [401, 401]
    assert is_broken(client)


def test_a_revoked_analyst_is_told_so(config_file, run):
    ada = bearer(holders.add_analyst(config_file, "ada", 5))
    run("analysts", "revoke", "ada", "--config", config_file)
    refusal = client_for(config_file).get(KEYS, headers=ada)
    assert refusal.status_code == 401 and "was revoked" in refusal.json()["detail"]


@pytest.mark.parametrize(
    "sign", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Origin"]
)
def test_a_relayed_request_needs_a_key_that_is_not_a_chat_clients(config, sign):
    relayed = {sign: "https://elsewhere.example"}
    assert client_for(config).get(KEYS, headers=relayed).status_code == 401
    client = client_for(config, Door("127.0.0.1", ["shared"], local_keys=["chat"]))
    assert client.get(KEYS, headers=relayed | bearer("chat")).status_code == 401
    assert client.get(KEYS, headers=relayed | bearer("shared")).status_code == 200


@pytest.mark.slow
def test_an_open_verifier_serves_local_clients_and_not_nginx(config_file, tmp_path, run):
    query = json.dumps({"text": MARKED})
    (tmp_path / "essay.txt").write_text(MARKED, "utf-8")
    with verifier(config_file) as service:
        for recipe in (RECIPE, "proxy_http_version 1.1;", "proxy_http_version 1.0;"):
            with tls_proxy(tmp_path, service.url, recipe) as url:
                for disguise in ({}, {"Connection": "keep-alive", "Origin": service.url}):
                    answer = httpx.post(
                        url + DETECT[1:], content=query, headers=disguise, verify=False, trust_env=False
                    )
                    assert answer.status_code == 401 and "proxy" in answer.text, recipe

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"watermarked" in direct.open(service.url + DETECT, query.encode()).read()
        assert b"main" in direct.open(service.url + KEYS).read()
        curl = [program("curl"), "--silent", "--noproxy", "*", "--data", query, service.url + DETECT]
        assert b"watermarked" in subprocess.check_output(curl)
        assert "watermarked" in run("detect", "--server", service.url, tmp_path / "essay.txt")[1]


def test_a_new_key_and_a_retirement_need_no_model(config_file, detector):
    model = FlakyModel(detector)
    client = client_for(config_file, model=model)
    model.is_down = True
    add_key(config_file, "next", retire_main=True)
    client.verifier.refresh()
    assert client.get(KEYS).json()["keys"] == ["next", "main"] and not is_broken(client)
    model.is_down = False
    result = client.post(DETECT, json={"text": MARKED}).json()
    assert result["key_retired"] and result["model"] == "flaky"


@pytest.mark.slow
def test_access_does_not_wait_for_a_rebuild_that_hangs_and_then_fails(
    config_file, detector, tmp_path, run, monkeypatch
):
    tries, release, detector_keys = [], threading.Event(), live_detector.detector_keys

    def hanging(*arguments):
        tries.append(arguments)
        assert release.wait(120)
        return detector_keys(*arguments)

    monkeypatch.setattr(live_detector, "detector_keys", hanging)
    monkeypatch.setattr(state, "_REFIT_SECONDS", 0.1)
    ada = bearer(holders.add_analyst(config_file, "ada", 5))
    client = client_for(config_file)
    client.verifier.follow_config()

    tokenizer = tmp_path / "tokenizer.json"
    add_key(config_file, "other", tokenizer=str(tokenizer))
    wait_for(lambda: tries)
    bo = bearer(holders.add_analyst(config_file, "bo", 5))
    run("analysts", "revoke", "ada", "--config", config_file)
    wait_for(lambda: [client.get(KEYS, headers=each).status_code for each in (ada, bo)] == [401, 200])

    release.set()
    wait_for(lambda: len(tries) > 1)
    assert is_broken(client)
    detector.keys[0].tokenizer.save(str(tokenizer))
    wait_for(lambda: not is_broken(client))
    assert client.get(KEYS, headers=bo).json()["keys"] == ["main", "other"]


def test_a_missing_tokenizer_holds_up_only_its_own_key(config_file, tmp_path):
    client = client_for(config_file)
    add_key(config_file, "other", retire_main=True, tokenizer=str(tmp_path / "missing.json"))
    ada = bearer(holders.add_analyst(config_file, "ada", 5))
    client.verifier.refresh()
    assert client.get(KEYS).status_code == 401 and is_broken(client)
    marked, human = client.post(DETECT, json={"texts": [MARKED, HUMAN]}, headers=ada).json()["results"]
    assert marked["key_retired"] and "1 of 2 keys" in human["warnings"][0]
