"""Keyed, one-way fingerprints of a reply, and their form in the log.

A line's fingerprints are also encrypted, under a nonce of its own. Otherwise the log alone would show which
replies share a passage, and a client who saw it could test a guess by having the service repeat that guess.

    base64(secret's id: 4 bytes, nonce: 11 bytes, fingerprints: 5 bytes each, XOR SHAKE128(key, nonce))
"""

import base64
import os
import re
import secrets
from collections.abc import Sequence
from hashlib import shake_128
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.audit.runs import RUN_STEPS, Hashes, chosen_hashes, letters_of, run_hashes
from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.storage import locked, store
from dipmark_vllm.scheme.siphash import keyed_values

_WIDTH = 5  # bytes, at which a chance hit is too rare to meet a second one in its line
_MASK = np.uint64((1 << 8 * _WIDTH) - 1)
_ID_BYTES = 4
_HEAD_BYTES = 15
_SECRET = re.compile(rb"[0-9a-fA-F]{32}")
_LONGEST_FILE = 256


class Fingerprinter:
    def __init__(self, secret: bytes) -> None:
        def derived(use: bytes, length: int) -> bytes:
            return shake_128(b"dipmark audit 1 " + use + secret).digest(length)

        self._id = derived(b"id", _ID_BYTES)
        self._multipliers = np.frombuffer(derived(b"runs", 8 * len(RUN_STEPS)), "<u8") | np.uint64(1)
        self._hash_key = derived(b"hash", 16)
        self._stream_key = derived(b"stream", 16)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                digits = file.read(_LONGEST_FILE).strip()
        except OSError as error:
            raise ConfigError(f"Cannot read the fingerprints' secret {path}: {error.strerror}") from None
        if not _SECRET.fullmatch(digits):
            raise ConfigError(f"The fingerprints' secret {path} must hold 32 hexadecimal digits and no more.")
        return cls(bytes.fromhex(digits.decode()))

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        if not path.exists():
            with locked(path):
                if not path.exists():  # another process may have been quicker
                    store(path, f"{secrets.token_hex(16)}\n")
        return cls.load(path)

    def of_every_run(self, letters: str) -> Hashes:
        return self._one_way(run_hashes(letters, self._multipliers))

    def sealed(self, replies: Sequence[str]) -> list[str]:
        """Each reply's field in the log. It is empty for one that is too short to be found."""
        chosen = chosen_hashes([letters_of(reply) for reply in replies], self._multipliers)
        values = self._one_way(np.concatenate(chosen)).astype("<u8")
        packed = values.view(np.uint8).reshape(-1, 8)[:, :_WIDTH]
        fields, start = [], 0
        for hashes in chosen:
            fields.append(self._seal(packed[start : start + len(hashes)].ravel()) if len(hashes) else "")
            start += len(hashes)
        return fields

    def can_open(self, field: bytes) -> bool:
        """`field` is decoded from base64, and is not empty."""
        return field.startswith(self._id) and len(field) > _HEAD_BYTES and len(field) % _WIDTH == 0

    def opened(self, fields: Sequence[bytes]) -> tuple[Hashes, NDArray[np.int64]]:
        """The fingerprints of all `fields`, end to end, and where each field's end."""
        bodies = [field[_HEAD_BYTES:] for field in fields]
        padding = bytes(8)  # so that the last one can be read as a whole word
        sealed = np.frombuffer(b"".join([*bodies, padding]), np.uint8)
        streams = [self._stream(field[:_HEAD_BYTES], len(field) - _HEAD_BYTES) for field in fields]
        plain = sealed ^ np.frombuffer(b"".join([*streams, padding]), np.uint8)
        ends = np.cumsum([len(body) // _WIDTH for body in bodies])
        words: Hashes = np.ndarray(ends[-1], "<u8", plain, strides=[_WIDTH])
        return words & _MASK, ends

    def _one_way(self, hashes: Hashes) -> Hashes:
        return (
            keyed_values(self._hash_key, (hashes >> np.uint64(32))[:, None], hashes.astype(np.uint32)) & _MASK
        )

    def _seal(self, plain: NDArray[np.uint8]) -> str:
        head = self._id + os.urandom(_HEAD_BYTES - _ID_BYTES)
        body = plain ^ np.frombuffer(self._stream(head, len(plain)), np.uint8)
        return base64.b64encode(head + body.tobytes()).decode()

    def _stream(self, head: bytes, length: int) -> bytes:
        return shake_128(self._stream_key + head).digest(length)
