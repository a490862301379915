"""Which keys were made for the tokenizer that a server really uses."""

from functools import cached_property

from tokenizers import Tokenizer

from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.config import KeyConfig, resolve
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.tokenizers.fingerprint import Encode, differences, encoder, fingerprint
from dipmark_vllm.keys.tokenizers.loading import Source, build, definitions, fingerprinter, key_tokenizer


class ServedTokenizer:
    """`encode` is the server's own, or None for an engine that deals in token ids only."""

    def __init__(self, source: Source, encode: Encode | None) -> None:
        self.name = source.name
        self._source = source
        self._encode = encode
        self._checked: set[tuple[str, str]] = set()

    def keyring(self, config: KeyConfig) -> Keyring:
        if not self._by_fingerprint:  # an engine that cannot tell which keys fit takes them all
            return Keyring.select(config)
        fingerprint_of = fingerprinter(config.folder)
        keyring = Keyring.select(config, lambda key: fingerprint_of(key) in self._by_fingerprint)
        for key_id, key in keyring.keys.items():
            self._require_same_ids(config, key_id, fingerprint_of(key))
        return keyring

    @cached_property
    def _by_fingerprint(self) -> dict[str, Tokenizer]:
        """Each form in which a key may have saved this tokenizer. The last one is the best."""
        forms = {}
        try:
            for definition in definitions(self._source, with_generic=True):
                tokenizer = build(definition, self._source)
                forms[fingerprint(tokenizer)] = tokenizer
        except TokenizerError:
            if self._encode is not None and not forms:
                raise
        return forms

    def _require_same_ids(self, config: KeyConfig, key_id: str, digest: str) -> None:
        """Equal fingerprints only show that both sides converted alike, not that they converted rightly."""
        key = config.keys[key_id]
        if self._encode is None or (key.tokenizer, digest) in self._checked:
            return
        is_saved_here = resolve(key.tokenizer, config.folder).is_file()  # a server needs only the config
        tokenizer = key_tokenizer(config, key_id) if is_saved_here else self._by_fingerprint[digest]
        # vLLM may guess a bare file's splitting rule just as wrongly as the key's conversion did.
        best = list(self._by_fingerprint.values())[-1]
        differing = differences(tokenizer, self._encode) or differences(tokenizer, encoder(best))
        if differing:
            name = self.name
            raise TokenizerError(
                f"The tokenizer of key {key_id} gives other ids than the one that vLLM loads from {name}, "
                f"for {', '.join(differing)}. Marked text could go undetected. Run `dipmark keys repair "
                f"--tokenizer {name}`, which keeps the secret. If they still differ, vLLM is misreading the "
                "model's files: give it a folder with the key's saved tokenizer, as tokenizer.json, in "
                "--tokenizer."
            )
        self._checked.add((key.tokenizer, digest))
