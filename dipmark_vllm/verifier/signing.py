"""Results that others can check: a compact JWS, signed with Ed25519.

The signing key is random, and has nothing to do with the watermark's secrets. Its file is PEM. The first
block is the private key that signs, and the later ones are the public keys of those that it replaced.
"""

import base64
import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from operator import length_hint
from pathlib import Path
from typing import Any

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from jwt.algorithms import OKPAlgorithm

from dipmark_vllm.detect.result import Detection
from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import ConfigError, DipmarkError
from dipmark_vllm.keys.storage import locked, store
from dipmark_vllm.models import Prompt
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report.choices import exclusion_warnings

TECHNIQUE = "DiPmark text watermark, format 1"

_ALGORITHM = "EdDSA"
_PEM_BLOCK = re.compile(rb"-----BEGIN [A-Z ]+-----.+?-----END [A-Z ]+-----", re.DOTALL)
_RESULT_CLAIMS = (
    *("verdict", "p_value", "log10_p", "threshold"),
    *("key_id", "key_tenant", "key_retired", "key_retired_reason"),
    *("method", "model", "count_only_keys", "repaired"),
)


class BadSignature(DipmarkError):
    """A signed result does not hold for the file and the public keys that it was checked with."""


class Signer:
    """It reads its file at each use, so a rotation needs no restart."""

    def __init__(self, path: Path, issuer: str | None = None) -> None:
        self._path = path
        _, self._public_keys = _read(path)
        # The oldest key names the verifier, because rotations keep it.
        self.issuer = issuer or f"urn:dipmark:verifier:{_jwk(self._public_keys[-1])['kid']}"

    def public_keys(self) -> dict[str, Any]:
        """If the file is lost, those that it last held, so that earlier results stay checkable."""
        with suppress(ConfigError):
            _, self._public_keys = _read(self._path)
        return {"keys": [_jwk(key) for key in self._public_keys]}

    def sign(self, claims: Mapping[str, Any]) -> str:
        private_key, self._public_keys = _read(self._path)
        payload = {"iss": self.issuer, "iat": int(time.time()), "technique": TECHNIQUE, **claims}
        return jwt.encode(payload, private_key, _ALGORITHM, {"kid": _jwk(private_key.public_key())["kid"]})


def claims_of(record: Record, result: Detection, sha256: str, key_ids: Sequence[str]) -> dict[str, Any]:
    """The verdict on `record`, which is in the text or file with that digest, and all that qualifies it."""
    prompt = record.text.prompt if isinstance(record.text, Document) else None
    asked = prompt.plain.removesuffix("\n\n") if isinstance(prompt, Prompt) else prompt
    return {
        "sha256": sha256,
        "member_sha256": list(record.digests),
        "record": record.label(),
        **{name: getattr(result, name) for name in _RESULT_CLAIMS},
        "keys_tried": list(key_ids),
        "passages": [[passage.start, passage.end] for passage in result.passages],
        "passage_keys": [passage.key_id for passage in result.passages],
        "other_keys": [asdict(key) for key in result.other_keys or ()],
        "excluded": result.excluded and asdict(result.excluded),
        "length": length_hint(record.text),
        "warnings": result.warnings + exclusion_warnings(result),
        "prompt_sha256": digest_of_text(asked) if asked else None,
    }


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def verified_claims(signed: str, public_keys: Any, content: bytes) -> dict[str, Any]:
    """The claims of `signed`, if one of `public_keys`, a JWK set, signed it about `content`.

    That is the file that was submitted, or a member or attachment of it that holds the text.
    """
    try:
        key_set = jwt.PyJWKSet.from_dict(public_keys)
    except (jwt.PyJWTError, AttributeError, TypeError):
        raise DipmarkError(
            "The public keys are not a JWK set, such as /.well-known/jwks.json gives."
        ) from None
    try:
        key = key_set[jwt.get_unverified_header(signed)["kid"]]
        # The time is a record, not a condition: this machine's clock may be behind the verifier's.
        claims = jwt.decode(signed, key.key, [_ALGORITHM], options={"verify_iat": False})
    except KeyError:
        raise BadSignature("It was signed with none of these public keys.") from None
    except jwt.PyJWTError as error:
        raise BadSignature(f"It was changed, or is not a signed result: {error}") from None
    if hashlib.sha256(content).hexdigest() not in (claims.get("sha256"), *claims.get("member_sha256", ())):
        raise BadSignature("The signature is good, but it is about other content than this file's.")
    return claims


def default_key_file(config: Path) -> Path:
    return config.with_name(f"{config.name}.signing-key")


def ensure_key(path: Path) -> None:
    if not path.exists():
        with locked(path):
            if not path.exists():  # another process may have been quicker
                _write(path, [])


def rotate_key(path: Path) -> bool:
    """Returns whether there was a key to replace. Otherwise it makes the first."""
    with locked(path):
        had_key = path.exists()
        _write(path, _read(path)[1] if had_key else [])
    return had_key


def _write(path: Path, earlier: list[Ed25519PublicKey]) -> None:
    pem = serialization.Encoding.PEM
    private = Ed25519PrivateKey.generate().private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = [key.public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo) for key in earlier]
    store(path, b"".join([private, *public]).decode())


def _read(path: Path) -> tuple[Ed25519PrivateKey, list[Ed25519PublicKey]]:
    """The key that signs, and every public key, newest first."""
    try:
        first, *later = _PEM_BLOCK.findall(path.read_bytes())
        private = serialization.load_pem_private_key(first, None)
        public = [private.public_key(), *map(serialization.load_pem_public_key, later)]
    except OSError as error:
        raise ConfigError(f"Cannot read the signing key {path}: {error.strerror}") from None
    except (ValueError, TypeError):
        private, public = None, []
    if not isinstance(private, Ed25519PrivateKey):
        raise ConfigError(f"{path} is not an Ed25519 key in PEM. `dipmark signing rotate` makes one.")
    return private, [key for key in public if isinstance(key, Ed25519PublicKey)]


def _jwk(key: Ed25519PublicKey) -> dict[str, str]:
    """Its id is its thumbprint, by RFC 7638."""
    fields = OKPAlgorithm.to_jwk(key, as_dict=True)
    canonical = json.dumps({name: fields[name] for name in ("crv", "kty", "x")}, separators=(",", ":"))
    thumbprint = base64.urlsafe_b64encode(hashlib.sha256(canonical.encode()).digest()).rstrip(b"=").decode()
    return {**fields, "kid": thumbprint, "alg": _ALGORITHM, "use": "sig"}
