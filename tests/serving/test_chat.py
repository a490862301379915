"""The unmodified `openai` client against vLLM's own server and a real chat model."""

import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from dipmark_vllm import Detector
from dipmark_vllm.detect import Document
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.verifier.signing import verified_claims
from tests.samples import HUMAN, MARKED
from tests.server import STORY
from tests.support import MODEL, dipmark, wait_for

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": STORY}]
LENGTH = 64
SAMPLING = {"temperature": 1.0, "top_p": 0.95}


def chat(server, seed=1, max_tokens=LENGTH, n=1, stream=False, **extra):
    return server.client.chat.completions.create(
        model=server.model,
        messages=MESSAGES,
        max_tokens=max_tokens,
        seed=seed,
        n=n,
        stream=stream,
        extra_body={**SAMPLING, **extra},
    )


def chat_text(server, **extra):
    return chat(server, **extra).choices[0].message.content


def stream_text(server, **extra):
    return "".join(
        chunk.choices[0].delta.content or "" for chunk in chat(server, seed=2, stream=True, **extra)
    )


def completion_text(server, **extra):
    create = server.client.completions.create
    prompt = "The lighthouse keeper found something strange:"
    return (
        create(model=server.model, prompt=prompt, max_tokens=LENGTH, seed=3, extra_body=extra).choices[0].text
    )


def responses_text(server, **extra):
    body = {"seed": 4, **extra}
    reply = server.client.responses.create(
        model=server.model, input=STORY, max_output_tokens=LENGTH, **SAMPLING, extra_body=body
    )
    assert reply.top_p == SAMPLING["top_p"]  # this route echoes the settings, which we must not have changed
    return reply.output_text


def messages_text(server, **extra):
    body = {"model": server.model, "messages": MESSAGES, "max_tokens": LENGTH, "seed": 5, **SAMPLING, **extra}
    return httpx.post(f"{server.url}/v1/messages", json=body, timeout=600).json()["content"][0]["text"]


def strong_replies(server):
    weak = server.metric("dipmark_reply_evidence_bucket", le="4.0")
    return server.metric("dipmark_reply_evidence_count") - weak


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def test_every_route_is_marked_unless_toggled_off_in_one_batch(server, tmp_path):
    routes = [chat_text, stream_text, completion_text, responses_text, messages_text]
    toggles = [{}, {"watermarking": False}]
    before = {name: server.metric("dipmark_requests_total", outcome=name) for name in ("marked", "opted_out")}
    strong = strong_replies(server)
    texts = together(*(lambda r=route, t=toggle: r(server, **t) for toggle in toggles for route in routes))

    replies = tmp_path / "replies.jsonl"
    replies.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    lines = dipmark("detect", "--json", "--config", server.config, replies).stdout.splitlines()
    assert [json.loads(line)["verdict"] == "watermarked" for line in lines] == [True] * 5 + [False] * 5, texts

    assert [
        server.metric("dipmark_requests_total", outcome=name) - count for name, count in before.items()
    ] == [5, 5]
    wait_for(lambda: strong_replies(server) - strong >= 5)
    assert server.metric("dipmark_tokens_total", outcome="skipped") >= 15


def test_a_seed_repeats_and_n_replies_differ(server):
    first = chat_text(server, max_tokens=12)
    cached = server.metric("vllm:prefix_cache_hits_total")
    again, other, several = together(
        lambda: chat_text(server, max_tokens=12, watermarking=True),
        lambda: chat_text(server, max_tokens=12, seed=9),
        lambda: chat(server, seed=None, max_tokens=12, n=4),
    )
    assert first == again != other
    assert len({choice.message.content for choice in several.choices}) == 4
    assert server.metric("vllm:prefix_cache_hits_total") > cached
    assert "without watermarking" not in server.log.read_text()


def test_decoding_modes_keep_their_meaning_and_the_mark(server):
    story = {
        "type": "object",
        "properties": {"story": {"type": "string", "minLength": 240, "maxLength": 240}},
        "required": ["story"],
        "additionalProperties": False,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "story", "schema": story}}
    # vLLM holds a call's arguments to the schema only when the tool is strict.
    tool = {"type": "function", "function": {"name": "publish", "parameters": story, "strict": True}}
    named = {"type": "function", "function": {"name": "publish"}}
    banned = 260  # " the"
    structured, called, penalised, biased, stopped, scored = together(
        lambda: chat(server, max_tokens=256, response_format=schema),
        lambda: chat(server, max_tokens=256, tools=[tool], tool_choice=named),
        lambda: chat(server, presence_penalty=0.5, frequency_penalty=0.5, repetition_penalty=1.1),
        lambda: chat(server, logit_bias={banned: -100, 2: 100}, min_tokens=LENGTH - 4, return_token_ids=True),
        lambda: chat(server, stop=["."], include_stop_str_in_output=True),
        lambda: chat(server, logprobs=True, top_logprobs=3),
    )
    structured, called, penalised, biased, stopped, scored = (
        reply.choices[0] for reply in (structured, called, penalised, biased, stopped, scored)
    )
    arguments = called.message.tool_calls[0].function.arguments
    assert [len(json.loads(text)["story"]) for text in (structured.message.content, arguments)] == [240, 240]
    assert banned not in biased.token_ids and len(biased.token_ids) == LENGTH - 3  # token 2 ends the reply
    assert stopped.finish_reason == "stop" and scored.message.content.startswith(stopped.message.content)

    unmarked = chat(server, max_tokens=1, logprobs=True, top_logprobs=20, watermarking=False).choices[0]
    ours, theirs = (
        {top.token: top.logprob for top in choice.logprobs.content[0].top_logprobs}
        for choice in (scored, unmarked)
    )
    assert len(ours) == 3 and ours == pytest.approx({token: theirs[token] for token in ours}, abs=1e-3)

    texts = [arguments, *(choice.message.content for choice in (structured, penalised, biased, scored))]
    verdicts = [result.verdict for result in Detector.from_config(server.config).detect_many(texts)]
    assert verdicts == ["watermarked"] * 5, texts


def test_what_cannot_be_marked_is_counted_or_refused(server):
    before = server.metric("dipmark_requests_total", outcome="unmarkable")
    assert chat_text(server, max_tokens=4, temperature=0)
    assert chat_text(server, max_tokens=2, temperature=0, use_beam_search=True)
    assert server.metric("dipmark_requests_total", outcome="unmarkable") - before >= 2
    with pytest.raises(openai.BadRequestError, match="temperature=0 leaves no choice"):
        chat(server, temperature=0, watermarking=True)
    with pytest.raises(openai.BadRequestError, match="not the id of a key"):
        stream_text(server, vllm_xargs={"dipmark_key": "nope"})


def test_status_names_the_key(server):
    fingerprint = KeyConfig.load(server.config).keys["main"].fingerprint
    status = {"policy": "default-on", "key_id": "main", "scheme": "layered", "key_fingerprint": fingerprint}
    assert httpx.get(f"{server.url}/v1/watermark").json() == status


def test_the_served_model_helps_the_detector_as_it_would_in_transformers(server):
    query = {"text": MARKED[:400], "prompt": STORY}
    before = server.metric("dipmark_requests_total", outcome="scoring")
    mounted = httpx.post(f"{server.url}/v1/watermark/detect", json=query, timeout=600).json()
    by_url, local, by_count = (
        Detector.from_config(server.config, model=model).detect(Document(query["text"], STORY))
        for model in (server.url, MODEL, False)
    )
    assert (mounted["method"], mounted["model"]) == (by_url.method, by_url.model) == ("model", MODEL)
    assert mounted["log10_p"] == pytest.approx(by_url.log10_p, rel=0.01)
    assert local.log10_p == pytest.approx(by_url.log10_p, rel=0.1)
    assert by_url.log10_p < 1.3 * by_count.log10_p
    # The two texts, and the probe with which a model by URL tries its server.
    assert server.metric("dipmark_requests_total", outcome="scoring") == before + 3


def test_an_upload_is_read_checked_and_signed_beside_the_served_model(server):
    essay = MARKED[:400].encode()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("ada.txt", essay)
        writer.writestr("bo.html", f"<!doctype html><p>{HUMAN[:400]}</p>")
        writer.writestr("cy.pdf", b"%PDF-1.7 cut short")
    upload = {"files": {"file": ("class.zip", archive.getvalue())}, "data": {"sign": "true"}}
    ada, bo, cy = httpx.post(f"{server.url}/v1/watermark/detect", **upload, timeout=600).json()["results"]
    assert (ada["source"], ada["verdict"], ada["model"]) == ("class.zip/ada.txt", "watermarked", MODEL)
    assert bo["verdict"] == "not_detected" and "error" in cy
    public_keys = httpx.get(f"{server.url}/.well-known/jwks.json").json()
    assert verified_claims(ada["signed"], public_keys, essay)["verdict"] == "watermarked"
