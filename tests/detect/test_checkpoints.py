"""The kinds of checkpoint that a name or a folder can stand for. These ones are tiny and untrained."""

import json

import numpy as np
import pytest

from benchmarks.dummy_model import write_model
from dipmark_vllm import DipmarkError
from dipmark_vllm.models import Predictions, Prompt, open_model

pytestmark = pytest.mark.slow

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE = {**LAYERS, "num_key_value_heads": 2, "vocab_size": 50}


@pytest.fixture
def folder(tmp_path):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    Qwen3ForCausalLM(Qwen3Config(**SHAPE)).save_pretrained(write_model(tmp_path, SHAPE))
    return tmp_path


def reads(model, prompt=None):
    (answer,) = model.read([np.arange(2, 20, dtype=np.uint32)], [prompt])
    return isinstance(answer, Predictions) and (answer.logprobs[1:] < 0).all()


def amend(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_half_an_emoji_in_a_prompt_is_left_out(folder):
    assert reads(open_model(folder), Prompt("w3 \ud83d", "\ud83d w4"))


def test_a_multimodal_checkpoint_reads_text(tmp_path):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    config = LlavaConfig(
        text_config={"model_type": "llama", **SHAPE},
        vision_config={"model_type": "clip_vision_model", "image_size": 32, **LAYERS},
    )
    LlavaForConditionalGeneration(config).save_pretrained(write_model(tmp_path, SHAPE))
    assert reads(open_model(tmp_path))


def test_a_quantised_checkpoint_that_cannot_run_is_sent_to_vllm(folder):
    amend(folder, quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(DipmarkError, match=r"(?s)it is quantised.*Serve it with vLLM"):
        open_model(folder)


def test_weights_that_are_missing_are_not_made_up(folder):
    amend(folder, attention_bias=True)
    with pytest.raises(DipmarkError, match="finds no weights"):
        open_model(folder)


def test_a_full_gpu_gives_way_to_the_cpu(folder, monkeypatch, caplog):
    import torch

    move = torch.nn.Module.to

    def to(module, device):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return move(module, device)

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.nn.Module, "to", to)
        model = open_model(folder)
    assert reads(model) and "runs on the CPU" in caplog.text
