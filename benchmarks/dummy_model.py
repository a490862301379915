"""A model folder for `--load-format dummy`, with an 8B model's shape and a key config.

Its weights are random and its words are "w0", "w1" and so on. The text is noise, and carries the mark.
"""

from pathlib import Path

from dipmark_vllm.keys.edits import create_config
from tests.dummy_models import write_model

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


def write_8b(folder: Path) -> Path:
    """Returns the key config, which is in the model's folder."""
    write_model(folder, SHAPE_8B)
    create_config(folder / "dipmark.toml", str(folder))
    return folder / "dipmark.toml"
