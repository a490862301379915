"""A model folder for `--load-format dummy`, with a key config: python -m benchmarks.dummy_model FOLDER

Its weights are random and its words are "w0", "w1" and so on. The text is noise, and carries the mark.
"""

import sys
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


if __name__ == "__main__":
    folder = write_model(Path(sys.argv[1]), SHAPE_8B)
    create_config(folder / "dipmark.toml", str(folder))
