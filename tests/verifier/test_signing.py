"""Signed results, checked as a third party would check them."""

import base64
import hashlib
import json
import stat

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from dipmark_vllm.verifier.paths import DETECT, PUBLIC_KEYS
from tests.samples import HUMAN, MARKED
from tests.support import SECRET, write_config
from tests.verifier.running import client_for


def decoded(part):
    return base64.urlsafe_b64decode(part + "==")


def sign(config, **query):
    return client_for(config).post(DETECT, json={"sign": True, **query}).json()["signed"]


@pytest.fixture
def verify(run, tmp_path):
    def verify(signed, content, config):
        files = [tmp_path / name for name in ("result.jws", "essay.txt", "jwks.json")]
        public_keys = client_for(config).get(PUBLIC_KEYS).text
        for file, text in zip(files, (signed, content, public_keys), strict=True):
            file.write_text(text, "utf-8")
        status, out, err = run("verify", *files[:2], "--public-keys", files[2])
        return status, out + err

    return verify


def test_a_signed_result_is_a_plain_jws_that_says_all_that_qualifies_the_verdict(config_file):
    header, payload, signature = sign(config_file, text=MARKED, prompt="Why?").split(".")
    (key,) = client_for(config_file).get(PUBLIC_KEYS).json()["keys"]
    public_key = Ed25519PublicKey.from_public_bytes(decoded(key["x"]))
    public_key.verify(decoded(signature), f"{header}.{payload}".encode())

    claims = json.loads(decoded(payload))
    assert claims["sha256"] == hashlib.sha256(MARKED.encode()).hexdigest()
    assert claims["prompt_sha256"] == hashlib.sha256(b"Why?").hexdigest()
    assert (claims["verdict"], claims["key_id"], claims["method"]) == ("watermarked", "main", "count")
    assert {"iss", "iat", "p_value", "threshold", "model", "warnings", "record", "technique"} < claims.keys()
    assert "d" not in key and MARKED[:20] not in str(claims)


def test_the_signing_key_is_private_and_owes_nothing_to_the_secret(config_file, tmp_path):
    twin = write_config(tmp_path / "twin.toml")
    first, second = (client_for(each).get(PUBLIC_KEYS).json() for each in (config_file, twin))
    key_file = tmp_path / "dipmark.toml.signing-key"
    assert first != second and SECRET not in key_file.read_text()
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600


def test_a_result_holds_after_a_restart_and_a_rotation(config_file, run, verify):
    old = sign(config_file, text=MARKED)
    assert run("signing", "rotate", "--config", config_file)[0] == 0
    new = sign(config_file, text=MARKED)
    assert old.split(".")[0] != new.split(".")[0]
    for signed in (old, new):
        status, said = verify(signed, MARKED, config_file)
        assert status == 0 and "watermarked" in said


def test_another_file_verdict_or_signer_fails(config_file, tmp_path, verify):
    signed = sign(config_file, text=HUMAN)
    header, payload, signature = signed.split(".")
    accusing = base64.urlsafe_b64encode(decoded(payload).replace(b"not_detected", b"watermarked"))
    forged = f"{header}.{accusing.decode().rstrip('=')}.{signature}"
    unsigned = base64.urlsafe_b64encode(decoded(header).replace(b"EdDSA", b"none")).decode().rstrip("=")
    cases = [
        (signed, HUMAN + " ", config_file, "other content"),
        (forged, HUMAN, config_file, "changed"),
        (f"{unsigned}.{payload}.", HUMAN, config_file, "changed"),
        (signed, HUMAN, write_config(tmp_path / "stranger.toml"), "none of these public keys"),
    ]
    for *given, cause in cases:
        status, said = verify(*given)
        assert status == 1 and cause in said


def test_an_upload_is_signed_as_it_was_submitted(config_file, verify):
    content = "".join(json.dumps({"id": name, "text": HUMAN}) + "\n" for name in ("ada", "bo"))
    upload = {"files": {"file": ("class.jsonl", content.encode())}, "data": {"sign": "true"}}
    results = client_for(config_file).post(DETECT, **upload).json()["results"]
    status, said = verify(results[1]["signed"], content, config_file)
    assert status == 0 and "id bo" in said
