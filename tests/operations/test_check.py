import json
import socket
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from dipmark_vllm.connection import ServerError
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.measure.canary import Canary, judge_texts
from dipmark_vllm.measure.client import Client
from dipmark_vllm.measure.probes import probes_in
from dipmark_vllm.measure.reference import Reference
from dipmark_vllm.reading.replies import visible_text
from dipmark_vllm.scheme import Watermark
from tests.support import SECRET, dipmark, write_config

MARK, STRANGER = Watermark(bytes.fromhex(SECRET)), Watermark(bytes(16))


@pytest.mark.parametrize(
    "url", ["http://gpu:8000", "http://gpu:8000/", "http://gpu:8000/v1", "http://gpu:8000/v1/", " gpu:8000\n"]
)
def test_a_url_may_be_typed_in_any_usual_way(url):
    assert Client(url).url == "http://gpu:8000"


@pytest.mark.parametrize(
    "url", ["", "http://", "ftp://gpu", "gpu:port", "gpu:80000", "http://me:hunter2@gpu"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(DipmarkError, match="URL") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)


def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ServerError, match="did not answer"):
        Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2).status()


@pytest.mark.parametrize(
    ("message", "visible"),
    [
        ({"content": "Answer"}, "Answer"),
        ({"content": "Answer", "reasoning": "Hmm"}, "Answer"),
        ({"content": None, "reasoning": "Hmm"}, ""),
        ({"content": "<think>Hmm\nhmm</think>Answer"}, "Answer"),
        ({"content": "Hmm</think>Answer"}, "Answer"),
        ({"content": "<think>Hmm"}, ""),
        ({"content": "[THINK]Hmm[/THINK]Answer"}, "Answer"),
    ],
)
def test_reasoning_is_not_visible_text(message, visible):
    assert visible_text({"message": message}) == visible


@pytest.mark.parametrize(
    ("marks", "length", "retired", "expected", "passed", "detail"),
    [
        ([MARK, MARK], 80, False, "marked", True, "marked with key main"),
        ([STRANGER, STRANGER], 80, False, "marked", False, "no mark found"),
        ([MARK, MARK, STRANGER], 80, False, "marked", False, "in 1 of 3 replies"),
        ([MARK], 80, True, "marked", False, "retired"),
        ([STRANGER, STRANGER], 80, False, "unmarked", True, "unmarked"),
        ([STRANGER, MARK], 80, False, "unmarked", False, "the policy says unmarked"),
        ([STRANGER], 10, False, "unmarked", False, "too little visible text"),
    ],
)
def test_replies_are_judged(marked_ids, marks, length, retired, expected, passed, detail):
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(1001)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    detector = Detector((DetectorKey("main", MARK, tokenizer, retired),))
    texts = [tokenizer.decode(marked_ids(mark, length, seed)) for seed, mark in enumerate(marks)]
    verdict = judge_texts(detector, texts, expected)
    assert verdict[0] == passed
    assert detail in verdict[1]


@pytest.mark.parametrize("rollout", [False, True])
def test_a_key_that_is_no_longer_active_passes_only_during_a_rollout(tmp_path, marked_ids, rollout):
    config = KeyConfig.load(write_config(tmp_path / "c.toml", {"new": {"secret": "5" * 32}, "old": {}}))
    detector = Detector.from_config(config)
    reply = {"message": {"content": detector.keys[0].tokenizer.decode(marked_ids(MARK))}}
    client = SimpleNamespace(model="model", card={}, status=lambda: None, chat=lambda *_, **__: reply)
    _, plain, _ = Canary(client, Reference.from_config(config), rollout=rollout).findings()
    assert plain.passed == rollout and "key old" in plain.detail


def test_a_model_that_marks_only_its_reasoning_fails(config_file, marked_ids):
    detector = Detector.from_config(config_file)
    reasoning, answer = (detector.keys[0].tokenizer.decode(marked_ids(mark)) for mark in (MARK, STRANGER))
    assert detector.detect(reasoning).verdict == "watermarked"

    def chat(prompt, max_tokens, **fields):
        if max_tokens < 1000:
            return {"message": {"content": f"<think>{reasoning}"}, "finish_reason": "length"}
        return {"message": {"content": f"<think>{reasoning}</think>{answer}"}, "finish_reason": "stop"}

    # No model that is small enough for these tests reasons.
    client = SimpleNamespace(model="model", card={}, status=lambda: None, chat=chat)
    _, plain, opt_out = Canary(client, Reference.from_config(KeyConfig.load(config_file))).findings()
    assert (plain.passed, opt_out.passed) == (False, True)
    assert "no mark found" in plain.detail


def test_probes_are_read_as_editors_and_kubernetes_leave_them(tmp_path, monkeypatch):
    assert [each.source for each in probes_in(tmp_path, None)] == ["VLLM_API_KEY"]
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data" / "acme").write_bytes(b"\xef\xbb\xbfacme-key\r\n")
    (tmp_path / "acme").symlink_to("..data/acme")
    assert [(each.tenant, each.api_key) for each in probes_in(tmp_path, None)] == [("acme", "acme-key")]
    monkeypatch.setenv("VLLM_API_KEY", "own")
    assert [each.api_key for each in probes_in(tmp_path, None)] == ["own", "acme-key"]


@pytest.mark.parametrize(
    "content", [b"", b"hunter2\nhunter3", b"hunter2\xff", b"hunter2" * 2000], ids=range(4)
)
def test_a_file_that_is_not_one_api_key_is_named_and_not_quoted(tmp_path, content):
    (tmp_path / "acme").write_bytes(content)
    with pytest.raises(DipmarkError, match="acme") as caught:
        probes_in(tmp_path, None)
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.slow
class TestAgainstTheServer:
    def check(self, server, config, *options):
        done = dipmark(
            "check", server.url, "--config", config, "--json", "--replies", 1, "--seed", 1, *options
        )
        findings = {each["check"]: each for each in map(json.loads, done.stdout.splitlines())}
        assert done.returncode == (0 if all(each["passed"] for each in findings.values()) else 1), done.stderr
        return findings

    def test_a_healthy_server_passes(self, server):
        findings = self.check(server, server.config, "--max-tokens", 72)
        assert {name: each["passed"] for name, each in findings.items()} == dict.fromkeys(
            ["key", "policy", "plain request", "opt-out"], True
        )

    def test_another_key_and_another_policy_fail(self, server, tmp_path):
        config = write_config(tmp_path / "other.toml", {"main": {"secret": "5" * 32}}, policy="required")
        assert KeyConfig.load(config).keys != KeyConfig.load(server.config).keys
        findings = self.check(server, config, "--max-tokens", 8)
        assert not any(each["passed"] for each in findings.values())
        assert "no key in this config has that fingerprint" in findings["key"]["detail"]
        assert "the config says required" in findings["policy"]["detail"]
        assert "served, but the policy says to refuse" in findings["opt-out"]["detail"]

    def test_a_model_that_is_not_served_is_named(self, server):
        done = dipmark("check", server.url, "--config", server.config, "--model", "other")
        assert done.returncode == 2
        assert "does not serve other" in done.stderr
