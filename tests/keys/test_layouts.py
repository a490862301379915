"""Models that have no tokenizer.json, against the tokenizers that their makers ship."""

import json
import shutil
from importlib.resources import files

import pytest
from huggingface_hub import hf_hub_download

from dipmark_vllm import Detector
from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.edits import create_config, repair_keys
from dipmark_vllm.keys.tokenizers import conversion
from dipmark_vllm.keys.tokenizers.loading import Source, load_tokenizer
from dipmark_vllm.keys.tokenizers.served import ServedTokenizer
from tests.support import MODEL

pytestmark = pytest.mark.slow

TEXT = "I don't think they're 12345 wrong.\nभारत एक विशाल देश है। Zażółć gęślą jaźń, 你好世界!"
GPT2 = "openai-community/gpt2"
OWN_CODE = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "{file}"}}

    def __init__(self, vocab_file, **options):
        ranks = load_tiktoken_bpe(vocab_file)
        self.model = tiktoken.Encoding("own", pat_str=r"{rule}", mergeable_ranks=ranks, special_tokens={{}})
        super().__init__(**options)

    vocab_size = property(lambda self: self.model.n_vocab)

    def get_vocab(self):
        return {{str(token): token for token in range(self.vocab_size)}}

    def encode(self, text, **options):
        return self.model.encode(text)
"""


def folder_with(folder, contents):
    folder.mkdir()
    for name, file in contents.items():
        shutil.copy(str(file), folder / name)
    return folder


def first_tokens_of(llama, file):
    """A folder with the start of that model's tiktoken file, as the whole takes long to convert."""
    lines = (files("llama_models") / llama / "tokenizer.model").read_text().splitlines(keepends=True)
    file.parent.mkdir()
    file.write_text("".join(lines[:20_000]))
    return file.parent


def ids_of(tokenizer):
    return tokenizer.encode(TEXT, add_special_tokens=False).ids


def test_llama_4_gets_its_rule_and_a_wrong_key_is_caught_and_repaired(tmp_path):
    from llama_models.llama4.tokenizer import Tokenizer

    folder = first_tokens_of("llama4", tmp_path / "llama" / "tokenizer.model")
    makers = Tokenizer(folder / "tokenizer.model").model.encode
    conversion.generic(str(folder), None).save(str(tmp_path / "wrong.json"))
    path = tmp_path / "dipmark.toml"
    wrong = create_config(path, str(tmp_path / "wrong.json"))
    assert ids_of(Detector.from_config(path).keys[0].tokenizer) != makers(TEXT)
    served = ServedTokenizer(Source(str(folder)), makers)
    with pytest.raises(TokenizerError, match="keys repair"):
        served.keyring(wrong)

    (key_id,) = repair_keys(path, str(folder))
    repaired = KeyConfig.load(path)
    assert served.keyring(repaired).keys[key_id].watermark == wrong.keys[key_id].watermark
    assert ids_of(Detector.from_config(path).keys[0].tokenizer) == makers(TEXT)


@pytest.mark.parametrize("file", ["tiktoken.model", "qwen.tiktoken"])
def test_a_models_own_code_gives_the_rule_and_runs_only_if_trusted(tmp_path, file, monkeypatch):
    import tiktoken
    from tiktoken.load import load_tiktoken_bpe

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = first_tokens_of("llama3", tmp_path / "own" / file)
    rule = r"\p{N}| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+"
    (folder / "own.py").write_text(OWN_CODE.format(file=file, rule=rule))
    settings = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    with pytest.raises(TokenizerError, match="--trust-remote-code"):
        create_config(tmp_path / "c.toml", str(folder))
    create_config(tmp_path / "c.toml", Source(str(folder), trust_remote_code=True))
    ranks = load_tiktoken_bpe(str(folder / file))
    makers = tiktoken.Encoding("own", pat_str=rule, mergeable_ranks=ranks, special_tokens={})
    assert ids_of(Detector.from_config(tmp_path / "c.toml").keys[0].tokenizer) == makers.encode(TEXT)


def test_a_vocabulary_with_merges(tmp_path):
    contents = {name: hf_hub_download(GPT2, name) for name in ("vocab.json", "merges.txt")}
    assert ids_of(load_tokenizer(str(folder_with(tmp_path / "m", contents)))) == ids_of(load_tokenizer(GPT2))


@pytest.mark.parametrize("file", ["240323.model.v3", "241114.model.v7"])
def test_mistrals_sentencepiece(tmp_path, file):
    from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer

    name = f"tokenizer{file[6:]}"
    shipped = files("mistral_common") / "data" / f"mistral_instruct_tokenizer_{file}"
    folder = folder_with(tmp_path / "m", {name: shipped})
    makers = SentencePieceTokenizer(str(folder / name))
    assert ids_of(load_tokenizer(str(folder))) == makers.encode(TEXT, bos=False, eos=False)


def test_gguf(tmp_path):
    from gguf import GGUFWriter

    original = load_tokenizer(GPT2)
    model = json.loads(original.to_str())["model"]
    writer = GGUFWriter(tmp_path / "model.gguf", "gpt2")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert ids_of(load_tokenizer(str(tmp_path / "model.gguf"))) == ids_of(original)


def test_a_revision_that_is_not_there_is_named(tmp_path, run):
    status, _, err = run(
        "keygen", "--config", tmp_path / "c.toml", "--tokenizer", MODEL, "--revision", "none"
    )
    assert status == 2 and "Cannot load the tokenizer" in err and not (tmp_path / "c.toml").exists()
