"""Model folders for `--load-format dummy`. Their words are "w0", "w1" and so on."""

import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers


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
