import copy

import numpy as np
import pytest
from tokenizers import Tokenizer

from benchmarks.dummy_model import write_model
from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.scheme import Watermark, scored_positions
from tests.support import MODEL, SECRET, write_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from dipmark_vllm.adapters.processor import DipmarkLogitsProcessor, HostReweighter  # noqa: E402
from dipmark_vllm.adapters.transformers import DipmarkConfig  # noqa: E402
from dipmark_vllm.draw.reweighter import DeviceReweighter  # noqa: E402
from tests.draw.rig import DEVICE, ON_GPU, TILES  # noqa: E402

pytestmark = pytest.mark.slow

WATERMARK = Watermark(bytes.fromhex(SECRET), window=2)
MARK = DipmarkConfig("main", WATERMARK)
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def tiny_model(vocabulary=8, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, initializer_range=0.2, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def worst_error(prompts, **arguments):
    """How far any step's distribution is from the format's, over replies that repeat texture keys often."""
    output = tiny_model().generate(
        prompts,
        max_new_tokens=40,
        return_dict_in_generate=True,
        output_scores=True,
        output_logits=True,
        **SAMPLING,
        **arguments,
    )
    unmarked = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.1),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopPLogitsWarper(0.9),
        ]
    )
    errors, start = [], prompts.shape[1]
    for row, reply in enumerate(output.sequences[:, start:].numpy()):
        marked = scored_positions(reply, 2)
        assert 5 < len(marked) < 38
        for step in range(40):
            p = (
                unmarked(output.sequences[:, : start + step], output.logits[step])[row]
                .double()
                .softmax(-1)
                .numpy()
            )
            if step in marked:
                p = WATERMARK.reweight(reply[step - 2 : step], np.arange(8), p)
            errors.append(np.abs(output.scores[step][row].softmax(-1).numpy() - p).max())
    return max(errors)


def test_each_row_is_reweighted_after_truncation_and_a_config_can_be_used_again():
    assert worst_error(torch.tensor([[1, 2, 3], [3, 3, 3]]), watermarking_config=MARK) < 1e-4
    assert worst_error(torch.tensor([[4]]), watermarking_config=MARK, num_return_sequences=3) < 1e-4


def test_control_reweighting_before_the_warpers_is_caught():
    assert worst_error(torch.tensor([[1, 2, 3]]), logits_processor=[DipmarkLogitsProcessor(WATERMARK)]) > 0.05


def test_a_rejected_draft_leaves_no_trace():
    scores = torch.zeros(1, 8)
    drafted, direct = DipmarkLogitsProcessor(WATERMARK), DipmarkLogitsProcessor(WATERMARK)
    for ids in ([0], [0, 1, 2], [0, 1, 2, 5, 6, 7]):
        drafted(torch.tensor([ids]), scores)
    direct(torch.tensor([[0]]), scores)
    final = torch.tensor([[0, 1, 2, 3, 4, 5, 6]])
    assert torch.equal(drafted(final, scores), direct(final, scores))
    assert not torch.equal(direct(final, scores), scores)


@pytest.mark.hub
def test_assisted_decoding_keeps_the_mark(config_file, tokenizer):
    model, mark = tiny_model(len(tokenizer)), DipmarkConfig.from_config(config_file, tokenizer=tokenizer)
    arguments = {"assistant_model": tiny_model(len(tokenizer), seed=1), "max_new_tokens": 30, **SAMPLING}
    detector = Detector.from_config(config_file)
    for config, found in ((mark, True), (None, False)):
        ids = model.generate(torch.tensor([[5, 6]]), watermarking_config=config, **arguments)
        assert (detector.detect(ids[0, 2:].tolist()).p_value < 1e-4) == found


@pytest.mark.hub
def test_a_chat_models_text_is_detected_with_the_same_config(config_file, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [
        [{"role": "user", "content": text}]
        for text in ("Tell a story.", "Write a poem about rain in a city.")
    ]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    mark = DipmarkConfig.from_config(config_file, tokenizer=tokenizer)
    ids = model.generate(
        **inputs, do_sample=True, min_new_tokens=60, max_new_tokens=60, watermarking_config=mark
    )
    texts = tokenizer.batch_decode(ids[:, -60:], skip_special_tokens=True)
    assert [r.verdict for r in Detector.from_config(config_file).detect_many(texts)] == ["watermarked"] * 2


@pytest.mark.parametrize("decoding", [{}, {"do_sample": False}, {"do_sample": True, "num_beams": 2}])
def test_decoding_that_cannot_be_marked_is_refused(decoding):
    with pytest.raises(DipmarkError, match="do_sample=True"):
        tiny_model().generate(torch.tensor([[1]]), max_new_tokens=5, watermarking_config=MARK, **decoding)


def test_the_settings_are_found_under_any_name_and_missing_ones_are_refused():
    def build(renamed):
        return MARK.construct_processor(8)

    assert isinstance(build(transformers.GenerationConfig(do_sample=True)), DipmarkLogitsProcessor)
    with pytest.raises(DipmarkError, match="no num_beams"):
        build(transformers.GenerationConfig(do_sample=True, num_beams=2))
    with pytest.raises(DipmarkError, match="holds no GenerationConfig"):
        build({"do_sample": True, "num_beams": 2})


def test_generate_marks_on_the_device_and_only_when_asked(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "tiny", {"vocab_size": 1024})
    path = write_config(tmp_path / "dipmark.toml", {"main": {"tokenizer": "tiny"}})
    mark = DipmarkConfig.from_config(path, tokenizer=Tokenizer.from_file(str(folder / "tokenizer.json")))
    devices, reweighter = set(), DeviceReweighter if ON_GPU else HostReweighter
    reweight = reweighter.__call__

    def recording(self, ids, scores):
        devices.add(scores.device.type)
        return reweight(self, ids, scores)

    monkeypatch.setattr(reweighter, "__call__", recording)
    model, prompts = tiny_model(1024).to(DEVICE), torch.tensor([[5, 6], [7, 8]], device=DEVICE)
    for config, verdict in ((mark, "watermarked"), (None, "not_detected")):
        ids = model.generate(prompts, max_new_tokens=80, watermarking_config=config, **SAMPLING)
        results = Detector.from_config(path).detect_many(ids[:, 2:].tolist())
        assert [result.verdict for result in results] == [verdict] * 2
    assert devices == {DEVICE}


def test_printed_and_saved_settings_hold_no_secret(tmp_path):
    settings = transformers.GenerationConfig(do_sample=True, watermarking_config=MARK)
    settings.save_pretrained(tmp_path)
    shown = (
        repr(settings)
        + repr(MARK)
        + repr(settings.to_dict())
        + (tmp_path / "generation_config.json").read_text()
    )
    assert "main" in shown and SECRET not in shown and repr(WATERMARK.secret) not in shown
    assert copy.deepcopy(settings).watermarking_config.watermark == WATERMARK


def test_a_model_that_was_saved_with_the_mark_loads_again(tmp_path):
    model = tiny_model()
    model.generation_config = transformers.GenerationConfig(do_sample=True, watermarking_config=MARK)
    model.save_pretrained(tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.do_sample


def test_the_kernels_give_the_distribution_that_numpy_gives_also_after_a_step_back():
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, (2, 16), generator=generator).to(DEVICE)
    on_host, on_device = HostReweighter(WATERMARK, 4), DeviceReweighter(WATERMARK, 4, TILES)
    changed = 0
    for length in (4, 6, 7, 8, 12, 9, 10, 16):
        scores = torch.randn(2, 100, generator=generator).to(DEVICE)
        scores[:, 50:] = -torch.inf
        expected = on_host(ids[:, :length], scores).softmax(-1)
        with np.errstate(all="ignore"):
            torch.testing.assert_close(
                on_device(ids[:, :length], scores).softmax(-1), expected, atol=1e-4, rtol=0
            )
        changed += ((expected - scores.softmax(-1)).abs().sum(1) > 0.1).sum().item()
    assert 2 < changed < 14  # some rows were marked, and some repeated a texture key


@pytest.mark.hub
def test_the_key_is_chosen_by_tokenizer(tmp_path, tokenizer):
    keys = {"other": {"tokenizer": "openai-community/gpt2"}, "ours": {}, "old": {"retired": True}}
    path = write_config(tmp_path / "keys.toml", keys, active=["other", "ours"])
    assert DipmarkConfig.from_config(path, tokenizer=tokenizer).key_id == "ours"
    for key_id, cause in (("other", "another tokenizer"), ("old", "retired"), ("absent", "unknown")):
        with pytest.raises(DipmarkError, match=cause):
            DipmarkConfig.from_config(path, tokenizer=tokenizer, key_id=key_id)
