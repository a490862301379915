"""Model folders for `--load-format dummy`.

Their weights are random and their words are "w0", "w1" and so on. The text is noise, and carries the mark.
"""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from dipmark_vllm.keys.edits import create_config

SHAPE_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
SHAPE_600M = SHAPE_8B | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}
SHAPE_FOR_A_CPU = SHAPE_8B | {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def write_model(folder: Path, shape: dict[str, int]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    model = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps({**model, "tie_word_embeddings": False, **shape}))
    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(shape["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_8b(folder: Path) -> Path:
    """Returns the key config, which is in the model's folder."""
    write_model(folder, SHAPE_8B)
    create_config(folder / "dipmark.toml", str(folder))
    return folder / "dipmark.toml"
