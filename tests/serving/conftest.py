import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.dummy_model import write_model
from tests.draw.rig import secret
from tests.support import MODEL, write_config

VOCAB, HIDDEN, HEAD = 1024, 64, 32


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A one-layer model with large random weights, so that its logits depend on the whole context, and a
    config with keys for it and for another model."""
    folder = tmp_path_factory.mktemp("tiny")
    shape = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": HIDDEN, "head_dim": HEAD}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = write_model(folder / "model", {**shape, **heads, "max_position_embeddings": 256})

    layer, rng = "model.layers.0", np.random.default_rng(0)
    square = [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
    square += [f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down")]
    norms = ["input_layernorm", "post_attention_layernorm"]
    weights = {name: rng.normal(0, 0.15, (HIDDEN, HIDDEN)) for name in square}
    weights |= {name: rng.normal(0, 0.15, (VOCAB, HIDDEN)) for name in ("model.embed_tokens", "lm_head")}
    weights |= {name: np.ones(HIDDEN) for name in ("model.norm", *(f"{layer}.{norm}" for norm in norms))}
    weights |= {f"{layer}.self_attn.{name}_norm": np.ones(HEAD) for name in "qk"}
    save_file(
        {f"{name}.weight": torch.tensor(w).float() for name, w in weights.items()},
        model / "model.safetensors",
    )

    keys = {
        "main": {},
        "second": {"window": 2},
        "paper": {"scheme": "paper", "alpha": 0.5},
        "old": {"retired": True},
        "chat": {"tokenizer": MODEL},
    }
    keys = {
        key_id: {"secret": secret(number).hex(), "tokenizer": "model", **fields}
        for number, (key_id, fields) in enumerate(keys.items())
    }

    def config(policy="default-on"):
        place = tmp_path_factory.mktemp(policy)
        (place / "model").symlink_to(model)
        return write_config(place / "dipmark.toml", keys, active=["chat", "main"], policy=policy)

    return model, config
