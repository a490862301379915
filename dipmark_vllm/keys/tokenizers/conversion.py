"""A `tokenizers` tokenizer for a model that has no tokenizer.json.

vLLM's loader reads the layout, or Transformers' where vLLM is not installed. A conversion is taken only if
it gives the ids that the loaded tokenizer gives.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import AddedToken, Tokenizer

from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.tokenizers.fingerprint import differences
from dipmark_vllm.keys.tokenizers.splitting import with_fitting_rule


def convert(location: str, revision: str | None, trust_remote_code: bool) -> Tokenizer:
    if not find_spec("transformers"):
        raise TokenizerError("it has no tokenizer.json; install `transformers` to convert it")
    loaded = _load(location, revision, trust_remote_code)
    encode = partial(loaded.encode, add_special_tokens=False)
    for candidate in _candidates(loaded, location, revision):
        if not differences(candidate, encode):
            has_tiktoken_file = _is_tiktoken_file(getattr(loaded, "vocab_file", None))
            is_bare_tiktoken = has_tiktoken_file and not _tiktoken_in(loaded)
            return with_fitting_rule(candidate) if is_bare_tiktoken else candidate
    raise TokenizerError(f"no conversion of its {type(loaded).__name__} gives the same ids")


def generic(location: str, revision: str | None) -> Tokenizer | None:
    """Transformers' conversion of a SentencePiece, tiktoken or Tekken file, whatever the model's class."""
    try:
        from transformers import TokenizersBackend

        return TokenizersBackend.from_pretrained(location, revision=revision).backend_tokenizer
    except Exception:  # it is only one of the candidates
        return None


def download_as_vllm_does(name: str, revision: str | None) -> str:
    from vllm.tokenizers.registry import resolve_tokenizer_args

    return str(resolve_tokenizer_args(name, revision=revision)[1])


def _load(location: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if location.endswith(".gguf"):
        return AutoTokenizer.from_pretrained(Path(location).parent, gguf_file=Path(location).name)
    load = AutoTokenizer.from_pretrained
    if find_spec("vllm"):
        load = import_module("vllm.tokenizers").get_tokenizer
    try:
        return load(location, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:
        if re.search("trust.remote.code", str(error)):
            raise TokenizerError("it runs code of its own, which needs --trust-remote-code") from None
        if (fallback := _without_a_config(location, revision)) is not None:
            return fallback
        raise


def _without_a_config(location: str, revision: str | None) -> Any:
    """A folder that has a vocabulary file, and no config to say what kind it is."""
    import transformers

    folder = Path(location)
    if (folder / "merges.txt").exists():
        kind = "GPT2Tokenizer"
    elif any(folder.glob("tokenizer.model.v*")):
        kind = "MistralCommonBackend"
    else:
        kind = "TokenizersBackend"
    try:
        return getattr(transformers, kind).from_pretrained(location, revision=revision)
    except Exception:  # the first loader's error says more
        return None


def _candidates(loaded: Any, location: str, revision: str | None) -> Iterator[Tokenizer]:
    if encoding := _tiktoken_in(loaded):
        yield _from_tiktoken(encoding)
    # Before the loader's own, because keys in use record this one's fingerprint.
    if converted := generic(location, revision):
        yield converted
    if backend := getattr(loaded, "backend_tokenizer", None):
        yield backend
    if model := _sentencepiece_in(loaded):
        yield _from_sentencepiece(model)


def _tiktoken_in(loaded: Any) -> Any:
    """The tiktoken encoding that a model's own code has built, as Kimi's and Qwen's do."""
    return next((member for member in vars(loaded).values() if hasattr(member, "_mergeable_ranks")), None)


def _sentencepiece_in(loaded: Any) -> bytes | None:
    """The SentencePiece model inside a model's own code, vLLM's Mistral tokenizer, or Transformers'."""
    for place in ("sp_model", "tokenizer._model", "tokenizer.instruct_tokenizer.tokenizer._model"):
        with suppress(AttributeError):
            return attrgetter(f"{place}.serialized_model_proto")(loaded)()
    return None


def _is_tiktoken_file(name: str | None) -> bool:
    if not name or not Path(name).is_file():
        return False
    with open(name, "rb") as file:
        return re.fullmatch(rb"[A-Za-z0-9+/=]+ \d+\s*", file.readline(200)) is not None


def _from_tiktoken(encoding: Any) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter = TikTokenConverter(pattern=encoding._pat_str)
    converter.load_tiktoken_bpe = lambda _: encoding._mergeable_ranks
    definition = json.loads(converter.converted().to_str())
    definition["model"]["vocab"].update(encoding._special_tokens)  # so that they keep their own ids
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in encoding._special_tokens])
    return tokenizer


def _from_sentencepiece(model: bytes) -> Tokenizer:
    from transformers import LlamaTokenizer

    with TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(model)
        return LlamaTokenizer.from_pretrained(folder).backend_tokenizer
