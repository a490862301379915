"""`vllm.LLM` on a tiny model. With its weights at zero a logit bias sets the distribution, and
`scheme/` alone says which tokens a seeded request must yield."""

import json

import numpy as np
import pytest
import torch

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.keys.edits import activate_key, retire_key
from dipmark_vllm.plugin.deciding.decision import STAMP, Decision, Outcome, stamp
from dipmark_vllm.plugin.engine.sampler import MarkingSampler
from dipmark_vllm.plugin.processor import DipmarkProcessor
from dipmark_vllm.scheme import History, Request, Sampling
from tests.draw.rig import ON_GPU
from tests.engine.rig import KEYS, TINY, SamplingParams, engine, sampler_rig, tiny_model

pytestmark = pytest.mark.slow

PROMPT = [5, 6, 7, 5, 6, 8, 5]
BIAS = {5: 32.0, 6: 31.0, 7: 30.5, 8: 30.0, 9: 29.3}  # few tokens, so that drafts hit and texture keys repeat
NUCLEUS = Sampling(top_p=0.95)
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
PROBABILISTIC = {"method": "draft_model", "draft_sample_method": "probabilistic"}
WITH_MTP = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_nextn_predict_layers": 1}


def reference(seed, length, key="main", sampling=NUCLEUS, bias=BIAS):
    logits, tokens = np.zeros(TINY["vocab_size"]), []
    logits[list(bias)] = list(bias.values())
    request = Request(KEYS[key].watermark, sampling, seed, len(PROMPT))
    history = History(request.watermark.window)
    for position in range(len(PROMPT) - 1, len(PROMPT) - 1 + length):
        tokens.append(request.next_token(logits, position, history.texture_key()))
        history.extend(tokens[-1:])
    return tokens


def generate(llm, params):
    outputs = llm.generate([{"prompt_token_ids": PROMPT}] * len(params), params, use_tqdm=False)
    return [list(choice.token_ids) for output in outputs for choice in output.outputs]


@torch.inference_mode()
def zero_weights(worker):
    """Of the target and its drafter. A captured graph sees this, and would not see a changed attribute."""
    runner = worker.model_runner
    for model in (runner.get_model(), getattr(runner.speculator, "model", None)):
        if isinstance(model, torch.nn.Module):
            for weights in model.parameters():
                weights.zero_()


def assert_follows_reference(llm, count=4, length=40):
    llm.collective_rpc(zero_weights)
    keys = [["main", "other"][seed % 4 == 3] for seed in range(count)]
    params = [
        SamplingParams(
            seed=seed, max_tokens=length, top_p=0.95, logit_bias=BIAS, extra_args={"dipmark_key": key}
        )
        for seed, key in enumerate(keys)
    ]
    assert generate(llm, params) == [reference(seed, length, key) for seed, key in enumerate(keys)]


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_preemption_chunked_prefill_and_recycled_slots(model, async_scheduling):
    scarce = {
        "block_size": 32,
        "max_model_len": 96,
        "num_gpu_blocks_override": 5,
        "max_num_batched_tokens": 16,
    }
    with engine(
        model, **scarce, max_num_seqs=4, async_scheduling=async_scheduling, disable_log_stats=False
    ) as llm:
        assert_follows_reference(llm, count=6)
        assert counter(llm, "vllm:num_preemptions") > 0
        assert llm.collective_rpc(lambda worker: type(worker.model_runner.sampler)) == [MarkingSampler]


@pytest.mark.parametrize(
    ("architecture", "speculation"),
    [
        ({}, {"method": "ngram", "prompt_lookup_max": 2, "prompt_lookup_min": 1}),
        ({}, {**PROBABILISTIC, "rejection_sample_method": "standard"}),
        ({}, {**PROBABILISTIC, "rejection_sample_method": "block"}),
        (LLAMA, {"method": "eagle"}),
        (WITH_MTP, {"method": "mtp", "num_speculative_tokens": 1}),
    ],
    ids=["ngram", "probabilistic", "block", "eagle", "mtp"],
)
def test_speculation_changes_no_token(model, architecture, speculation, monkeypatch):
    """The same tokens: so the same green excess, and no trace of a rejected draft in the history."""
    if speculation.get("rejection_sample_method") == "standard":
        monkeypatch.setenv("DIPMARK_KEYED_DRAFTS", "0")
    tiny_model(model, **architecture)
    draft = {"model": str(model)} if speculation["method"] in ("draft_model", "eagle") else {}
    config = {"num_speculative_tokens": 3, **draft, **speculation}
    # Transformers would read a qwen2 model's tokenizer.json as Qwen's, so that file is served from elsewhere.
    tokenizer = str(tiny_model(model.with_name("tokenizer")))
    with engine(model, tokenizer=tokenizer, speculative_config=config, disable_log_stats=False) as llm:
        if speculation["method"] != "ngram":
            llm.collective_rpc(draft_as_if_biased)
        assert_follows_reference(llm, length=40 if speculation["method"] == "ngram" else 16)
        accepted = counter(llm, "vllm:spec_decode_num_accepted_tokens")
        assert counter(llm, "vllm:spec_decode_num_draft_tokens") > accepted > 0


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_keyed_drafts_are_accepted_and_change_no_token(model, method, monkeypatch):
    """The model drafts for itself. Its random weights leave every token about as likely as any other."""
    speculation = {"method": "draft_model", "model": str(model), "draft_sample_method": method}
    marked = [SamplingParams(seed=seed, max_tokens=13, top_k=50, ignore_eos=True) for seed in range(2)]
    unmarked = [SamplingParams(seed=2, max_tokens=5, top_k=50, ignore_eos=True, watermarking=False)]
    replies, accepted = {}, {}
    for keyed in "01":
        monkeypatch.setenv("DIPMARK_KEYED_DRAFTS", keyed)
        config = {"num_speculative_tokens": 3, **speculation}
        with engine(model, speculative_config=config, disable_log_stats=False) as llm:
            before = counter(llm, "vllm:spec_decode_num_accepted_tokens")
            replies[keyed] = generate(llm, marked + unmarked)
            accepted[keyed] = counter(llm, "vllm:spec_decode_num_accepted_tokens") - before
    assert replies["1"] == replies["0"]
    assert accepted["1"] >= 16 and accepted["0"] <= 6


def test_keyed_drafts_of_a_raised_request_change_no_token(model, monkeypatch):
    """At the request's own temperature, vLLM would find our drafts impossible, and serve token 0."""
    config = model.with_name("dipmark.toml")
    config.write_text(f"{config.read_text()}\n[floor]\ntemperature = 1.0\nraise_requests = true\n")
    monkeypatch.setenv("DIPMARK_KEYED_DRAFTS", "1")
    speculation = {"num_speculative_tokens": 3, "model": str(model), **PROBABILISTIC}
    with engine(model, speculative_config=speculation) as llm:
        llm.collective_rpc(zero_weights)
        settings = {"max_tokens": 16, "top_p": 0.95, "logit_bias": BIAS}
        llm.collective_rpc(draft_as_if_biased)
        replies = generate(
            llm, [SamplingParams(seed=seed, temperature=0.01, **settings) for seed in range(3)]
        )
    assert replies == [reference(seed, 16) for seed in range(3)]


def draft_as_if_biased(worker):
    """The drafter prefers the same tokens as the target does, so that their likeliest is often drawn."""

    def compute_logits(hidden_states, *_, **__):
        return bias.expand(len(hidden_states), -1).contiguous()

    bias = torch.zeros(TINY["vocab_size"], dtype=worker.model_config.head_dtype)
    bias[list(BIAS)] = torch.tensor([32, 31.5, 31.5, 31.5, 31.5], dtype=bias.dtype)
    bias = bias.to(worker.device)
    worker.model_runner.speculator.model.compute_logits = compute_logits


def test_a_request_that_skips_validation_follows_the_config(model, monkeypatch):
    config = model.with_name("dipmark.toml")
    with engine(model) as llm:
        monkeypatch.setattr(DipmarkProcessor, "validate_params", classmethod(lambda *_: None))
        activate_key(config, "other")
        retire_key(config, "main")
        (reply,) = generate(llm, [SamplingParams(seed=0, max_tokens=150, ignore_eos=True)])
    result = Detector.from_config(config).detect(reply)
    assert (result.verdict, result.key_id) == ("watermarked", "other")


def test_a_thinking_budget_wins_and_the_answer_is_marked(model):
    markers = {"reasoning_start_str": "w20", "reasoning_end_str": "w21"}
    with engine(model, reasoning_config=markers) as llm:
        params = SamplingParams(seed=0, max_tokens=30, thinking_token_budget=6, ignore_eos=True)
        tokens = list(llm.generate({"prompt_token_ids": [3, 20]}, params)[0].outputs[0].token_ids)
    assert tokens[6] == 21
    assert Detector.from_config(model.with_name("dipmark.toml")).detect(tokens[7:]).verdict == "watermarked"


@pytest.mark.skipif(ON_GPU, reason="needs two devices, which only the CPU can pretend to be")
def test_tensor_parallel_ranks_draw_alike(model, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    with engine(model, tensor_parallel_size=2, worker_extension_cls="tests.engine.rig.DrawRecorder") as llm:
        for go_astray in (False, True):  # the control: one rank's seeds are its own
            llm.collective_rpc("record_draws", args=(go_astray,))
            replies = generate(llm, [SamplingParams(n=3, max_tokens=8, ignore_eos=True)])
            first, second = llm.collective_rpc("recorded_draws")
            assert len(first) >= 8 and len(set(map(tuple, replies))) == 3
            assert (first == second) != go_astray


def test_without_a_key_config_nothing_is_marked_and_asking_is_an_error(model, monkeypatch):
    monkeypatch.delenv("DIPMARK_CONFIG")
    with engine(model) as llm:
        (reply,) = generate(llm, [SamplingParams(seed=0, max_tokens=20, ignore_eos=True)])
        for asking in ({"watermarking": True}, {"extra_args": {"dipmark_key": "main"}}):
            with pytest.raises(Exception, match="started without DIPMARK_CONFIG"):
                generate(llm, [SamplingParams(**asking)])
        assert generate(llm, [SamplingParams(max_tokens=2, extra_args={STAMP: "marked"})])  # a client's stamp

        from_a_front_end = SamplingParams()
        stamp(from_a_front_end, Decision(Outcome.MARKED, "policy", "main", "its fingerprint", is_final=True))
        with pytest.raises(DipmarkError, match="marks with key main, but this engine was started without"):
            generate(llm, [from_a_front_end])
    assert Detector.from_config(model.with_name("dipmark.toml")).detect(reply).verdict != "watermarked"


def test_a_key_that_the_engine_lacks_stops_it():
    params = SamplingParams()
    stamp(params, Decision(Outcome.MARKED, "policy", "main", "another secret's fingerprint"))
    with pytest.raises(DipmarkError, match="the front end marks with key main"):
        sampler_rig("fast", [params], [[1]], 100)


def test_vllms_own_watermark_still_works_without_a_key_config(model, monkeypatch):
    monkeypatch.delenv("DIPMARK_CONFIG")
    with engine(model, watermark_config={"key": 42}) as llm:
        assert len(generate(llm, [SamplingParams(max_tokens=5, ignore_eos=True, watermarking=True)])[0]) == 5


def test_a_pooling_model_starts_untouched(model, monkeypatch):
    monkeypatch.setenv("DIPMARK_CONFIG", "no such file")
    with engine(model, runner="pooling", convert="embed") as llm:
        assert len(llm.embed("w3 w4")[0].outputs.embedding) == TINY["hidden_size"]


def test_another_tokenizer_stops_the_engine(model, tmp_path):
    other = tiny_model(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"].update(w2=3, w3=2)
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match="No active key was made for the served tokenizer"), engine(other):
        pass
