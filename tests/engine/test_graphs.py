"""The engine with real CUDA graphs. Without a GPU the same tests run eagerly, and nothing is replayed."""

import logging
from collections import Counter

import pytest

from benchmarks.drafts import KEYED_DRAFTS_ARE_ON
from dipmark_vllm.scheme import Sampling
from tests.draw.rig import ON_GPU
from tests.engine.rig import SamplingParams, engine, tiny_model
from tests.engine.test_engine import (
    LLAMA,
    PROBABILISTIC,
    WITH_MTP,
    assert_follows_reference,
    counter,
    generate,
    reference,
    zero_weights,
)

pytestmark = pytest.mark.slow

# Whole graphs need no torch.compile, so they work with any build of torch.
GRAPHS = {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
OPTIONS = GRAPHS if ON_GPU else {}
# Three requests leave padding in a graph for four, and their ends shrink the batch.
LENGTHS = (64, 48, 32) if ON_GPU else (12, 9, 6)
KEY_IDS = ("main", "other", "main")
TOP_K = 16


def count_replays(llm):
    """A live count of replays, for each of vLLM's sets of graphs that must be used."""
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    managers = {"target": runner.cudagraph_manager}
    if runner.speculator is not None:
        managers["first draft"] = runner.speculator.prefill_cudagraph_manager
        if runner.speculator.num_speculative_steps > 1:
            managers["later drafts"] = runner.speculator.decode_cudagraph_manager
    replays = Counter(dict.fromkeys(managers, 0))

    def watch(name, manager):
        replay = manager.run_fullgraph

        def counting(*arguments, **options):
            replays[name] += 1
            return replay(*arguments, **options)

        manager.run_fullgraph = counting

    for name, manager in managers.items():
        assert bool(manager.graphs) == ON_GPU, f"{name}: {len(manager.graphs)} graphs were captured"
        watch(name, manager)
    return replays


def assert_replayed(replays):
    assert all((count > 0) == ON_GPU for count in replays.values()), replays


def accepted_share(llm):
    """Of drafts by a drafter whose logits are the target's. The replies must be the reference's."""
    llm.collective_rpc(zero_weights)
    requests = list(enumerate(zip(LENGTHS, KEY_IDS, strict=True)))
    settings = {"top_k": TOP_K, "ignore_eos": True}
    params = [
        SamplingParams(seed=seed, max_tokens=length, extra_args={"dipmark_key": key}, **settings)
        for seed, (length, key) in requests
    ]
    expected = [reference(seed, length, key, Sampling(top_k=TOP_K), {}) for seed, (length, key) in requests]
    assert generate(llm, params) == expected
    accepted = counter(llm, "vllm:spec_decode_num_accepted_tokens")
    return accepted / counter(llm, "vllm:spec_decode_num_draft_tokens")


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM's loggers do not pass their records on to pytest's."""
    logger = logging.getLogger("vllm.dipmark")
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: level >= logging.INFO)
    monkeypatch.setattr(logger, "handle", caplog.handler.handle)
    return caplog


def test_plain_decoding_follows_the_reference(model):
    with engine(model, **OPTIONS) as llm:
        replays = count_replays(llm)
        assert_follows_reference(llm, count=5, length=LENGTHS[0])
    assert_replayed(replays)


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "unkeyed"])
@pytest.mark.parametrize(
    ("architecture", "speculation"),
    [
        ({}, PROBABILISTIC),
        (LLAMA, {"method": "eagle"}),
        (WITH_MTP, {"method": "mtp", "num_speculative_tokens": 1}),
    ],
    ids=["draft-model", "eagle", "mtp"],
)
def test_drafts_change_no_token_and_only_keyed_ones_are_accepted(
    model, architecture, speculation, keyed, log, monkeypatch
):
    if not keyed:
        monkeypatch.setenv("DIPMARK_KEYED_DRAFTS", "0")
    tiny_model(model, **architecture)
    draft = {} if speculation["method"] == "mtp" else {"model": str(model)}
    config = {"num_speculative_tokens": 3, **draft, **speculation}
    tokenizer = str(tiny_model(model.with_name("tokenizer")))
    with engine(
        model, tokenizer=tokenizer, speculative_config=config, disable_log_stats=False, **OPTIONS
    ) as llm:
        replays = count_replays(llm)
        share = accepted_share(llm)
        if keyed:  # the drafter knows nothing of this one's logit bias, so its keyed drafts are rejected
            assert_follows_reference(llm, count=3, length=LENGTHS[-1])
    assert (KEYED_DRAFTS_ARE_ON in log.text) == keyed, log.text
    assert "stay off" not in log.text
    assert share > 0.9 if keyed else share < 0.3
    assert_replayed(replays)
