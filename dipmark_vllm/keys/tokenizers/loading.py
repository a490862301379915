"""Loading the tokenizer that a key was made for. A tokenizer.json needs no other library."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import tokenizers
from tokenizers import Tokenizer

from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.config import Key, KeyConfig, resolve
from dipmark_vllm.keys.tokenizers.fingerprint import fingerprint

TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Source:
    """Where a tokenizer comes from. `name` is a path, taken from `folder`, or else a hub name."""

    name: str
    folder: Path = Path()
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def path(self) -> Path:
        return resolve(self.name, self.folder)

    @property
    def location(self) -> str:
        """What other libraries' loaders take."""
        return str(self.path) if self.path.exists() else self.name

    def failure(self, cause: object) -> TokenizerError:
        guessed = f"{self.name} (there is no {self.path}, so it was taken for a hub name)"
        return TokenizerError(
            f"Cannot load the tokenizer {self.path if self.path.exists() else guessed}: {cause}"
        )


def load_tokenizer(name: str, folder: Path = Path()) -> Tokenizer:
    """Its own truncation and padding are off. A hub tokenizer that is cached needs no network call."""
    source = Source(name, folder)
    return build(next(definitions(source)), source)


def key_tokenizers(config: KeyConfig) -> dict[str, Tokenizer]:
    """Each key's tokenizer, checked against its fingerprint. Keys that name the same one share it."""
    loaded: dict[tuple[str, str | None], Tokenizer] = {}
    by_key = {}
    for key_id, key in config.keys.items():
        identity = key.tokenizer, key.tokenizer_fingerprint
        if identity not in loaded:
            loaded[identity] = key_tokenizer(config, key_id)
        by_key[key_id] = loaded[identity]
    return by_key


def key_tokenizer(config: KeyConfig, key_id: str) -> Tokenizer:
    key = config.keys[key_id]
    source = Source(key.tokenizer, config.folder)
    for definition in definitions(source, key.tokenizer_fingerprint is not None):
        tokenizer = build(definition, source)
        if key.tokenizer_fingerprint is None or _matches(tokenizer, definition, key.tokenizer_fingerprint):
            return tokenizer
    raise TokenizerError(
        f"The tokenizer {key.tokenizer} is not the one that key {key_id} was made for: it does not "
        f"match keys.{key_id}.tokenizer_fingerprint. Restore the original tokenizer."
    )


def fingerprinter(folder: Path) -> Callable[[Key], str]:
    """Gives the fingerprint that a key records, or else that of its tokenizer, which it reads only once."""
    named = cache(lambda name: _fingerprint_of(next(definitions(Source(name, folder)))))
    return lambda key: key.tokenizer_fingerprint or named(key.tokenizer)


def definitions(source: Source, with_generic: bool = False) -> Iterator[bytes]:
    """The tokenizer as JSON: its own file, or else a conversion.

    A key may record the fingerprint of Transformers' generic conversion, even where that one splits text
    wrongly. `with_generic` offers it first, for a caller that has a fingerprint to choose by.
    """
    try:
        source = _from_modelscope(source)
        if own := _own_definition(source):
            yield own
            return
        from dipmark_vllm.keys.tokenizers import conversion

        if with_generic and (generic := conversion.generic(source.location, source.revision)):
            yield generic.to_str().encode()
        yield conversion.convert(source.location, source.revision, source.trust_remote_code).to_str().encode()
    except Exception as error:  # each loader has errors of its own
        raise source.failure(error) from None


def build(definition: bytes, source: Source) -> Tokenizer:
    try:
        return _parsed(definition)
    except Exception as error:  # `tokenizers` raises the base class
        raise source.failure(error) from None


def _parsed(definition: bytes) -> Tokenizer:
    tokenizer = Tokenizer.from_buffer(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@lru_cache(8)
def _fingerprint_of(definition: bytes) -> str:
    return fingerprint(_parsed(definition))


def _matches(tokenizer: Tokenizer, definition: bytes, expected: str) -> bool:
    """A fingerprint takes longer than a detection, so a match is remembered in an empty file.

    Its name is a digest of all that the match depends on, so it cannot vouch for anything else.
    """
    digest = hashlib.sha256(f"{expected} {tokenizers.__version__} ".encode() + definition).hexdigest()
    note = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dipmark", digest)
    if os.path.exists(note):
        return True
    if fingerprint(tokenizer) != expected:
        return False
    with suppress(OSError):  # a read-only home costs time only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    return True


def _from_modelscope(source: Source) -> Source:
    """Where vLLM takes its models from ModelScope, a name means the folder that vLLM downloads."""
    uses_modelscope = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
    if not uses_modelscope or source.path.exists():
        return source
    from dipmark_vllm.keys.tokenizers import conversion

    return replace(source, name=conversion.download_as_vllm_does(source.name, source.revision), revision=None)


def _own_definition(source: Source) -> bytes | None:
    path = source.path
    if path.is_file():
        return None if path.suffix == ".gguf" else path.read_bytes()
    if path.is_dir():
        file = path / TOKENIZER_FILE
        return file.read_bytes() if file.exists() else None
    return _from_hub(source.name, source.revision)


def _from_hub(name: str, revision: str | None) -> bytes | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, TOKENIZER_FILE, revision=revision)
    if isinstance(cached, str):
        return Path(cached).read_bytes()

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(name, TOKENIZER_FILE, revision=revision)).read_bytes()
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        return None
