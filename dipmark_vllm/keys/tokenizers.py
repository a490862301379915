"""Loading a tokenizer, and telling whether it is the one that a key was made for."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import tokenizers
from tokenizers import Tokenizer

from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.config import KeyConfig

TOKENIZER_FILE = "tokenizer.json"

# Frozen with format 1. Libraries write the same normaliser and pre-tokeniser in different ways, so the
# fingerprint takes what they do to these texts. Every character here was in Unicode 6.
_PROBES = (
    "The keeper's lamp isn't lit; THEY'LL wait, won't they? McDonald paid $1234567.89 on 2027-01-02.",
    "def f(x_1):\n\tif x_1 >= 10:\r\n        return {'a': [1, 2]}  # ok\n\n\nhttp://a.b/c?d=e",
    "Zażółć gęślą jaźń. Größe, café, cafe\u0301, \ufb01n, \uff21\u00b2. Привет, мир! 你好，世界。 \U0001f600",
)


def load_tokenizer(name: str, folder: Path = Path(), revision: str | None = None) -> Tokenizer:
    """The tokenizer at the path `name`, taken from `folder`, or else the one with that hub name.

    Its own truncation and padding are off. A hub tokenizer that is cached needs no network call.
    """
    return _load(name, folder, revision)[0]


def fingerprint(tokenizer: Tokenizer) -> str:
    """A digest of what decides token ids. Frozen with format 1, and defined in docs/format.md."""
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = tokenizer.get_vocab(with_added_tokens=True)
    parts = [
        sorted(zip(vocabulary.values(), vocabulary, strict=True)),
        model.get("merges", []),
        # Thousandths, because a score's last digits change as it passes through JSON and float32.
        [round(score * 1000) for _, score in model["vocab"]] if model["type"] == "Unigram" else [],
        [tokenizer.encode(probe, add_special_tokens=False).ids for probe in _PROBES],
    ]
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()


def key_tokenizers(config: KeyConfig) -> dict[str, Tokenizer]:
    """Each key's tokenizer, checked against its fingerprint. Keys that name the same one share it."""
    loaded = {name: _load(name, config.folder) for name in {key.tokenizer for key in config.keys.values()}}
    for key_id, key in config.keys.items():
        if key.tokenizer_fingerprint and not _has_fingerprint(
            *loaded[key.tokenizer], key.tokenizer_fingerprint
        ):
            raise TokenizerError(
                f"The tokenizer {key.tokenizer} is not the one that key {key_id} was made for: it does not "
                f"match keys.{key_id}.tokenizer_fingerprint. Restore the original tokenizer."
            )
    return {key_id: loaded[key.tokenizer][0] for key_id, key in config.keys.items()}


def key_fingerprints(config: KeyConfig) -> dict[str, str]:
    """Each key's tokenizer fingerprint: the recorded one, or else that of the tokenizer it names."""
    unrecorded = {key.tokenizer for key in config.keys.values() if key.tokenizer_fingerprint is None}
    computed = {name: fingerprint(load_tokenizer(name, config.folder)) for name in unrecorded}
    return {
        key_id: key.tokenizer_fingerprint or computed[key.tokenizer] for key_id, key in config.keys.items()
    }


def _load(name: str, folder: Path, revision: str | None = None) -> tuple[Tokenizer, bytes]:
    """The tokenizer, and the JSON that it was built from."""
    path = folder / Path(name).expanduser()
    try:
        if path.is_file():
            source = path.read_bytes()
        elif path.is_dir():
            file = path / TOKENIZER_FILE
            source = file.read_bytes() if file.exists() else _converted(str(path), None)
        else:
            source = _from_hub(name, revision)
        tokenizer = Tokenizer.from_buffer(source)
    except Exception as error:  # `tokenizers` raises the base class
        place = path if path.exists() else f"{name} (there is no {path}, so it was taken for a hub name)"
        raise TokenizerError(f"Cannot load the tokenizer {place}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, source


def _has_fingerprint(tokenizer: Tokenizer, source: bytes, expected: str) -> bool:
    """A fingerprint takes longer than a detection, so a match is remembered in an empty file.

    Its name is a digest of all that the match depends on, so it cannot vouch for anything else.
    """
    digest = hashlib.sha256(f"{expected} {tokenizers.__version__} ".encode() + source).hexdigest()
    note = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dipmark", digest)
    if os.path.exists(note):
        return True
    if fingerprint(tokenizer) != expected:
        return False
    with suppress(OSError):  # a read-only home costs time only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    return True


def _from_hub(name: str, revision: str | None) -> bytes:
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
        return _converted(name, revision)


def _converted(name: str, revision: str | None) -> bytes:
    """A SentencePiece, tiktoken or Tekken tokenizer, which has no tokenizer.json of its own."""
    try:
        from transformers import TokenizersBackend
    except ImportError:
        raise TokenizerError(f"it has no {TOKENIZER_FILE}; install `transformers` to convert it") from None
    return TokenizersBackend.from_pretrained(name, revision=revision).backend_tokenizer.to_str().encode()
