"""A model behind a URL that answers wrongly. A small server of our own gives the wrong answers."""

import html
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.connection import Connection, ServerError
from dipmark_vllm.detect import Document, loading
from dipmark_vllm.measure.bench.process import load_generator
from dipmark_vllm.measure.client import Client
from dipmark_vllm.models import Prompt, open_model
from tests.samples import MARKED
from tests.support import write_config

KEY = 'sk-zebra/"quoted"&\\-giraffe'


def response(body, status="200 OK"):
    content = body if isinstance(body, str) else json.dumps(body)
    return f"HTTP/1.0 {status}\r\n\r\n{content}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.asked.append(self.path)
        answer = self.server.wrong(self.path, fields) or response(self.right(fields))
        self.wfile.write(answer.encode())

    do_GET = do_POST

    def right(self, fields):
        if self.path == "/v1/models":
            return {"data": [{"id": "small"}]}
        if self.path == "/tokenize":
            text = fields.get("prompt") or " ".join(turn["content"] for turn in fields["messages"])
            return {"tokens": self.server.tokenizer.encode(text, add_special_tokens=False).ids}
        return scored(fields, lambda token: {token: -1.0, token + 1: -2.0})


def scored(fields, step):
    steps = [
        {rival: {"logprob": value} for rival, value in step(token).items()} for token in fields["prompt"]
    ]
    return {"choices": [{"prompt_logprobs": [None, *steps[1:]]}]}


@pytest.fixture
def site(detector):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.tokenizer, site.asked, site.wrong = detector.keys[0].tokenizer, [], lambda path, fields: None
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


@pytest.mark.parametrize(
    "answer",
    [
        response({"error": {"message": f"Bearer {KEY} is not allowed"}}, "403 Forbidden"),
        response({"detail": [{"input": KEY}]}, "422 Unprocessable"),
        response(f"<p>{html.escape(KEY)}</p>", "500 Error"),
        response(f"see /login?key={quote(KEY, safe='')}", "302 Found"),
        response("x" * 490 + KEY, "503 Cut"),
        response([KEY]),
        response({"results": [{"error": KEY}]}),
        response({"data": [{"id": KEY}]}),
        response("", f"403 {KEY}"),
        f"{KEY}\r\n\r\n",
    ],
    ids=range(10),
)
def test_a_server_that_repeats_the_api_key_does_not_spread_it(site, monkeypatch, caplog, answer):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    site.wrong = lambda path, fields: answer
    try:
        said = Connection(site.url).request("/v1/models")
    except ServerError as error:
        said = error
    assert "[API key]" in f"{said} {caplog.text}" and "zebra" not in f"{said} {caplog.text}"


@pytest.mark.slow
def test_the_load_test_does_not_spread_the_api_key_either(site, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    site.wrong = lambda path, fields: path == "/v1/completions" and response("", f"403 Not {KEY}")
    with load_generator(KEY, time_limit=300) as send:
        _, (reply,) = send(Client(site.url), [{"prompt": "a", "max_tokens": 8}], 1)
    assert "Not [API key]" in reply.error


def test_a_key_that_is_a_common_word_is_left_in_a_reply(site, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "test")
    site.wrong = lambda path, fields: response({"text": "a test", "error": "not test"})
    assert Connection(site.url).request("/") == {"text": "a test", "error": "not [API key]"}


GARBAGE = {
    "a negative id": lambda token: {token: -1, -1: -2},
    "a huge id": lambda token: {token: -1, 1 << 32: -2},
    "NaN": lambda token: {token: -1, token + 1: float("nan")},
    "a huge logprob": lambda token: {token: -1e300},
    "a positive logprob": lambda token: {token: 3.5},
    "more than certainty": lambda token: {token: -0.1, token + 1: -0.1},
    "another token": lambda token: {token + 1: -1},
}


@pytest.mark.parametrize("step", GARBAGE.values(), ids=GARBAGE)
def test_a_garbled_answer_costs_its_own_text_alone(site, config, step):
    detector = Detector.from_config(config, model=site.url)
    site.wrong = lambda path, fields: len(fields["prompt"]) > 50 and response(scored(fields, step))
    failed, short = detector.detect_many([MARKED, "A few words."])
    assert (failed.verdict, short.verdict) == ("error", "too_short") and "the model" in failed.error


@pytest.mark.parametrize("tokens", [None, [], [-1], [1 << 32], ["a"], 7], ids=str)
def test_garbled_ids_of_a_prompt_cost_its_own_text_alone(site, config, tokens):
    detector = Detector.from_config(config, model=site.url)
    answer = response({"tokens": tokens, "prompt_token_ids": tokens})
    site.wrong = lambda path, fields: "messages" in fields and answer
    failed, unasked = detector.detect_many([Document(MARKED, "Why?"), MARKED])
    assert "did not answer as vLLM does" in failed.error and unasked.verdict == "watermarked"


@pytest.mark.parametrize(
    "cards", [7, [7], [{}], [{"id": None}], *([{"id": "m", "max_model_len": n}] for n in (1, "9"))], ids=str
)
def test_a_malformed_list_of_models_is_named(site, cards):
    site.wrong = lambda path, fields: response({"data": cards})
    with pytest.raises(DipmarkError, match="/v1/models did not answer as vLLM does"):
        open_model(site.url)


def test_half_an_emoji_in_a_prompt_is_left_out(site, config):
    texts = [Document(MARKED, Prompt("Why?\ud83d", "\ude00Be brief.")), Document(MARKED, "\ud83d")]
    results = Detector.from_config(config, model=site.url).detect_many(texts)
    assert [result.verdict for result in results] == ["watermarked"] * 2


def test_a_server_that_answers_as_llama_cpp_does_is_told_what_it_lacks(site, config):
    answers = {"/tokenize": {"tokens": []}, "/v1/completions": {"choices": [{"text": "a", "logprobs": None}]}}
    site.wrong = lambda path, fields: path in answers and response(answers[path])
    with pytest.raises(DipmarkError, match=r"llama\.cpp, do not give\. Serve the model with vLLM"):
        Detector.from_config(config, model=site.url)


@pytest.mark.parametrize("logit", [14.0, -90.0])
def test_logits_are_refused_when_the_model_is_opened(site, logit):
    site.wrong = lambda path, fields: (
        path == "/v1/completions" and response(scored(fields, lambda token: {token: logit}))
    )
    with pytest.raises(DipmarkError, match="--logprobs-mode raw_logits"):
        open_model(site.url)


def test_a_reload_asks_the_model_nothing_and_compares_each_tokenizer_once(site, tmp_path, monkeypatch):
    config = write_config(tmp_path / "c.toml", {f"k{n}": {"secret": f"{n:032x}"} for n in range(1, 6)})
    model = open_model(site.url)
    Detector.from_config(config, model=model)
    site.asked.clear()
    compared, differences = [], loading.differences
    monkeypatch.setattr(loading, "differences", lambda *pair: compared.append(pair) or differences(*pair))
    assert all(key.model is model for key in Detector.from_config(config, model=model).keys)
    assert (site.asked, len(compared)) == ([], 1)
