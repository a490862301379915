"""Set-ups that must be refused, on vLLM's real config objects."""

import importlib

import pytest
from vllm import EngineArgs
from vllm.v1.worker.gpu.sample import logits_processor
from vllm.v1.worker.gpu.sample.sampler import Sampler

from dipmark_vllm import DipmarkError
from dipmark_vllm.plugin.engine import startup
from dipmark_vllm.plugin.engine.sampler import MarkingSampler
from dipmark_vllm.plugin.processor import DipmarkProcessor
from tests.engine.rig import SamplingParams, engine
from tests.engine.test_engine import assert_follows_reference

pytestmark = pytest.mark.slow

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


class Another(logits_processor.LogitsProcessor):
    def apply(self, logits, ctx):
        return logits


def refusal(model, **options):
    config = EngineArgs(str(model), load_format="dummy", enforce_eager=True, **options).create_engine_config()
    return "; ".join(startup.incompatibilities(config))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"watermark_config": {"key": 1}}, "vLLM's own watermark"),
        ({"logprobs_mode": "processed_logprobs"}, "processed_logprobs"),
        ({"logprobs_mode": "processed_logits"}, "processed_logits"),
        ({"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}, "sampling-mask"),
        ({"enable_trace_replay": True}, "trace-replay"),
        ({"logits_processors": [Another]}, "must be the last"),
        ({"logits_processors": [DipmarkProcessor, Another]}, "must be the last"),
        ({"logits_processors": [DipmarkProcessor, startup.PROCESSOR]}, "once"),
        (
            {
                "speculative_config": {
                    **NGRAM,
                    "rejection_sample_method": "synthetic",
                    "synthetic_acceptance_length": 2,
                }
            },
            "'synthetic' accepts unmarked drafts",
        ),
    ],
)
def test_refused(model, options, cause):
    assert cause in refusal(model, **options)


def test_the_rust_front_end_is_refused(model, monkeypatch):
    from vllm import envs

    assert not refusal(model, logprobs_mode="raw_logits")
    monkeypatch.setitem(vars(envs), "VLLM_USE_RUST_FRONTEND", None)  # "auto"
    assert "Rust front end" in refusal(model)


def test_the_standalone_cpu_runner_is_refused(model, monkeypatch):
    monkeypatch.setattr(type(startup.current_platform), "uses_standalone_cpu_model_runner", lambda *_: True)
    with pytest.raises(DipmarkError, match="standalone CPU runner"):
        startup.prepare_process()


def test_a_refusal_stops_the_engine(model):
    with pytest.raises(DipmarkError, match="trace-replay"), engine(model, enable_trace_replay=True):
        pass


def test_other_processors_work_where_ours_is_listed_last(model):
    with engine(model, logits_processors=[Another, startup.PROCESSOR]) as llm:
        assert_follows_reference(llm, count=1, length=12)


def test_the_self_test_catches_a_sampler_that_scales_before_processors(model, monkeypatch):
    apply = Sampler.apply_sampling_params
    monkeypatch.setattr(
        Sampler, "apply_sampling_params", lambda self, x, *a, **k: apply(self, 2 * x, *a, **k)
    )
    with pytest.raises(DipmarkError, match="self-test failed"), engine(model):
        pass


def test_the_self_test_runs_the_fast_path(model, monkeypatch):
    draw = MarkingSampler._draw
    monkeypatch.setattr(MarkingSampler, "_draw", lambda self, logits, layout: draw(self, -logits, layout))
    with pytest.raises(DipmarkError, match="self-test failed"), engine(model):
        pass


def test_the_advice_on_order_names_a_processor_that_the_model_appends(model):
    advice = refusal(model, logits_processors=[startup.PROCESSOR, Another]).partition("--logits-processors ")[
        2
    ]
    assert advice.split() == [f"{Another.__module__}:Another", startup.PROCESSOR]


def test_an_unknown_interface_stops_only_those_with_a_key_config(model, monkeypatch):
    entry = importlib.import_module("dipmark_vllm.plugin.entry")
    monkeypatch.delattr(logits_processor.LogitsProcessor, "apply_staged_writes")
    with pytest.raises(DipmarkError, match=r"lacks LogitsProcessor\.apply_staged_writes"):
        entry._load()
    monkeypatch.delenv("DIPMARK_CONFIG")
    inert = entry._load()(None, None)
    assert not inert.add_request(0, SamplingParams()) and inert.apply("logits", None) == "logits"
