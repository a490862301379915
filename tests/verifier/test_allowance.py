"""What an analyst's requests cost, and what happens at her limit."""

import io
from zipfile import ZipFile

import pytest

from benchmarks.processes import verifier
from dipmark_vllm.keys import holders
from dipmark_vllm.reading import sandbox
from dipmark_vllm.verifier.allowance import CHARACTERS_A_TEXT, Allowance, Bill
from dipmark_vllm.verifier.intake import Lane
from dipmark_vllm.verifier.paths import DETECT, PLAIN_DETECT, SUMMARY
from tests.samples import MARKED, parsed
from tests.verifier.running import FlakyModel, bearer, client_for

FOUR_TEXTS = "a " * (2 * CHARACTERS_A_TEXT)


def analyst(config, limit, **options):
    api_key = holders.add_analyst(config, "ada", limit)
    client = client_for(config, **options)
    client.headers.update(bearer(api_key))
    return client


def status_of(client, texts):
    return client.post(DETECT, json={"texts": ["a"] * texts}).status_code


def zipped(members):
    with ZipFile(archive := io.BytesIO(), "w") as files:
        for name, data in members.items():
            files.writestr(name, data)
    return {"file": ("files.zip", archive.getvalue())}


def test_the_rate_limit_counts_texts_and_their_length_for_each_analyst(config_file):
    ada, bo = (bearer(holders.add_analyst(config_file, name, 5)) for name in ("ada", "bo"))
    client = client_for(config_file)
    assert client.post(DETECT, json={"texts": ["a", "b", "c"]}, headers=ada).status_code == 200
    long_text = {"text": "a " * (CHARACTERS_A_TEXT + 1)}
    refused = client.post(DETECT, json=long_text, headers=ada)
    assert refused.status_code == 429 and 0 < int(refused.headers["Retry-After"]) <= 720
    assert client.post(DETECT, json=long_text, headers=bo).status_code == 200
    assert client.post(DETECT, json={"texts": ["a", "b"]}, headers=ada).status_code == 200


@pytest.mark.parametrize(
    "query",
    [
        {"texts": [{"text": "a", "formatting": [[0, 0, FOUR_TEXTS]]}]},
        {"texts": [{"pool": ["a", {"text": "a", "formatting": [[0, 0, FOUR_TEXTS]]}]}]},
        {"texts": [{"pool": [{"text": "a", "prompt": "Why?", "system": FOUR_TEXTS}]}]},
        {"text": "a", "prompt": FOUR_TEXTS},
    ],
    ids=["formatting", "a member's formatting", "a member's system prompt", "prompt"],
)
def test_all_that_is_scored_or_read_counts(config_file, detector, query):
    assert analyst(config_file, 3, model=FlakyModel(detector)).post(DETECT, json=query).status_code == 413


def test_both_routes_draw_on_one_allowance_which_can_be_lifted_for_one_analyst(config_file, run):
    ada, bo = (bearer(holders.add_analyst(config_file, name, 2)) for name in ("ada", "bo"))
    client = client_for(config_file)

    def statuses(headers):
        paths = DETECT, PLAIN_DETECT, PLAIN_DETECT
        return [client.post(path, json={"text": "a"}, headers=headers).status_code for path in paths]

    def limit(*arguments):
        status = run("analysts", "limit", *arguments, "--config", config_file)[0]
        client.verifier.refresh()
        return status

    assert [statuses(each) for each in ({}, ada, bo)] == [[401] * 3, [200, 200, 429], [200, 200, 429]]
    assert limit("ada", "unlimited") == 0
    assert [statuses(ada), statuses(bo)] == [[200] * 3, [429] * 3]
    assert [limit("ada", "0"), limit("ada", "none"), limit("nobody", "5"), limit("ada", "1")] == [2, 2, 2, 0]
    assert statuses(ada) == [429] * 3


def test_an_analyst_at_her_limit_takes_no_lane(config_file, monkeypatch):
    client = analyst(config_file, 2)
    assert status_of(client, 2) == 200
    assert client.post(SUMMARY, json=[]).status_code == 200
    monkeypatch.setattr(Lane, "run", lambda *_: pytest.fail("it took a lane"))
    assert client.post(DETECT, files=zipped({"a.txt": "a"})).status_code == 429


def test_a_reservation_is_held_until_its_request_closes():
    allowance = Allowance(5)
    bill = Bill(allowance)
    bill.reserve(3 * CHARACTERS_A_TEXT)
    assert int(allowance.left()) == 2
    bill.close()
    assert allowance.left() == 5


def test_a_large_file_with_little_text_costs_little_and_bad_input_nothing(config_file):
    client = analyst(config_file, 3)
    assert client.post(DETECT, content="{").status_code == 400
    thumbnails = b"\xd0\xcf\x11\xe0" + bytes(2 * len(FOUR_TEXTS))
    assert client.post(DETECT, files=zipped({"a.txt": "a", "Thumbs.db": thumbnails})).status_code == 200
    assert [status_of(client, 2), status_of(client, 1)] == [200, 429]


def test_files_are_read_no_further_than_the_allowance_reaches(config_file, monkeypatch):
    client = analyst(config_file, 50)
    taken, unpacked = [], sandbox.unpacked
    monkeypatch.setattr(sandbox, "unpacked", lambda row: taken.append(row) or unpacked(row))
    assert status_of(client, 48) == 200
    upload = zipped({f"{number}.txt": "a" for number in range(40)})
    assert [client.post(DETECT, files=upload).status_code for _ in range(5)] == [429] * 5
    assert len(taken) == 3 + 2  # each try that is read costs its reservation


def test_a_check_that_our_model_failed_is_free_and_bad_input_is_not(config_file, detector):
    model = FlakyModel(detector)
    client = analyst(config_file, 3, model=model)
    model.is_down = True
    ours, theirs = client.post(DETECT, json={"texts": [MARKED, [-1]]}).json()["results"]
    assert (
        "model failed" in ours["error"] and "/srv" not in ours["error"] and "not a token" in theirs["error"]
    )
    assert client.post(DETECT, json={"text": MARKED}).status_code == 503
    model.is_down = False
    assert [status_of(client, 2), status_of(client, 1)] == [200, 429]


@pytest.mark.slow
def test_detect_keeps_the_results_that_it_paid_for(config_file, run, tmp_path, monkeypatch):
    monkeypatch.setenv("DIPMARK_API_KEY", holders.add_analyst(config_file, "ada", 3))
    (tmp_path / "texts.jsonl").write_text('{"text": "a"}\n' * 6)
    with verifier(config_file, DIPMARK_API_KEY="") as service:
        status, out, _ = run("detect", "--json", "--server", service.url, tmp_path / "texts.jsonl")
    results = parsed(out)
    assert status == 2 and [result.get("verdict") for result in results] == ["too_short"] * 3 + [None] * 3
    assert all("not checked" in result["error"] and "limit" in result["error"] for result in results[3:])
