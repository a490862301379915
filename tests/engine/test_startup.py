"""Set-ups that must be refused, on vLLM's real config objects."""

import importlib
from types import SimpleNamespace

import pytest
from vllm import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.worker.gpu.sample import logits_processor
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from dipmark_vllm import DipmarkError
from dipmark_vllm.plugin import worker
from dipmark_vllm.plugin.deciding import validation
from dipmark_vllm.plugin.deciding.decision import stamped
from dipmark_vllm.plugin.engine import startup
from dipmark_vllm.plugin.engine.sampler import MarkingSampler
from dipmark_vllm.plugin.processor import DipmarkProcessor
from dipmark_vllm.plugin.vllm_internals.server import EngineClient
from tests.engine.rig import SamplingParams, engine
from tests.engine.test_engine import assert_follows_reference
from tests.support import write_config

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
    monkeypatch.setattr(type(current_platform), "uses_standalone_cpu_model_runner", lambda *_: True)
    with pytest.raises(DipmarkError, match="standalone CPU runner"):
        importlib.import_module("dipmark_vllm.plugin.entry")._load()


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


@pytest.fixture
def warnings(monkeypatch):
    logged = []
    monkeypatch.setattr(
        worker.logger, "warning", lambda message, *values, **_: logged.append(message % values)
    )
    return logged


def with_one_more_parameter(monkeypatch):
    def sample_random(self, *arguments, one_more=None):
        return original(self, *arguments)

    original = Sampler._sample_random
    monkeypatch.setattr(Sampler, "_sample_random", sample_random)
    return "sample_random takes"


def with_a_wrong_fast_path(monkeypatch):
    draw = MarkingSampler._draw
    monkeypatch.setattr(MarkingSampler, "_draw", lambda self, logits, layout: draw(self, -logits, layout))
    return "self-test failed"


@pytest.mark.parametrize("change", [with_one_more_parameter, with_a_wrong_fast_path])
def test_a_fast_path_that_does_not_fit_gives_way_to_the_plain_one(model, change, monkeypatch, warnings):
    cause = change(monkeypatch)
    with engine(model) as llm:
        assert llm.collective_rpc(lambda worker: type(worker.model_runner.sampler)) == [Sampler]
        assert_follows_reference(llm, count=1, length=12)
    assert any("slower logits path" in line and cause in line for line in warnings)


def test_the_self_test_catches_a_verification_that_ignores_processors(model, monkeypatch):
    def verifying_raw_logits(self, logits, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(self.sampler, "apply_sampling_params", lambda logits, *_: logits)
            return verify(self, logits, *arguments, **options)

    verify = rejection_sampler.RejectionSampler._verify
    monkeypatch.setattr(rejection_sampler.RejectionSampler, "_verify", verifying_raw_logits)
    with (
        pytest.raises(DipmarkError, match="verification of drafts gave"),
        engine(model, speculative_config=NGRAM),
    ):
        pass


def test_keyed_drafts_stay_off_where_the_drafter_has_changed(model, monkeypatch, warnings):
    def sample_draft(
        self, hidden_states, sample_src_positions, idx_mapping, temperature, seeds, draft_step, draft_logits
    ):
        return self.compute_draft_logits(-hidden_states, 0).argmax(-1)

    monkeypatch.setattr(DraftModelSpeculator, "sample_draft", sample_draft)
    monkeypatch.setenv("DIPMARK_KEYED_DRAFTS", "1")
    speculation = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}
    with engine(model, speculative_config=speculation) as llm:
        assert_follows_reference(llm, count=1, length=6)
    assert any("keyed drafts stay off" in line and "drafter gave other" in line for line in warnings)


def test_where_the_engine_cannot_be_found_no_key_is_guessed(tmp_path, monkeypatch):
    """No frame of this test belongs to an engine."""
    params = SamplingParams()
    monkeypatch.setenv("DIPMARK_CONFIG", str(write_config(tmp_path / "one.toml")))
    validation.validate(params)
    assert stamped(params).key_id == "main"

    keys = {"main": {}, "other": {"tokenizer": "another/model"}}
    monkeypatch.setenv("DIPMARK_CONFIG", str(write_config(tmp_path / "two.toml", keys)))
    with pytest.raises(DipmarkError, match="which model a request is for"):
        validation.validate(SamplingParams())


def test_an_engine_client_that_has_changed_stops_the_server():
    parts = {"vllm_config": None, "engine_core": None, "renderer": None, "add_request": AsyncLLM.add_request}
    client = SimpleNamespace(**parts, generate=AsyncLLM.generate)
    assert EngineClient(client).intercept(print, print) == (AsyncLLM.generate, AsyncLLM.add_request)

    client = SimpleNamespace(**parts, generate=lambda request_id, prompt, sampling_params: None)
    with pytest.raises(DipmarkError, match=r"takes \(request_id, prompt"):
        EngineClient(client).intercept(print, print)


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
