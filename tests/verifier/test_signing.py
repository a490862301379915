"""Signed results, checked as a third party would check them."""

import base64
import hashlib
import html
import io
import json
import stat
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.verifier.paths import DETECT, PUBLIC_KEYS, REPORT
from tests.samples import HUMAN, JOURNEYS, MARKED
from tests.support import DATA, SECRET, write_config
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
    assert (claims["verdict"], claims["key_id"], claims["method"]) == ("watermarked", "main", "weights")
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


def test_an_essays_result_holds_for_that_essay_and_its_zip_but_for_no_classmates(config_file, tmp_path, run):
    essays = {"ada.txt": MARKED.encode(), "bo.txt": HUMAN.encode()}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, data in essays.items():
            writer.writestr(name, data)
    client = client_for(config_file)
    upload = {"files": {"file": ("class.zip", archive.getvalue())}, "data": {"sign": "true"}}
    (tmp_path / "ada.jws").write_text(client.post(DETECT, **upload).json()["results"][0]["signed"])
    (tmp_path / "jwks.json").write_text(client.get(PUBLIC_KEYS).text)

    statuses = {}
    for name, data in {**essays, "class.zip": archive.getvalue()}.items():
        (tmp_path / name).write_bytes(data)
        given = tmp_path / "ada.jws", tmp_path / name
        statuses[name] = run("verify", *given, "--public-keys", tmp_path / "jwks.json")[0]
    assert statuses == {"ada.txt": 0, "bo.txt": 1, "class.zip": 0}


@pytest.mark.parametrize(("signed", "file"), [("zip.jws", "zip.zip"), ("text.jws", "clean/s3.txt")])
def test_a_result_that_an_earlier_release_signed_still_holds(run, signed, file):
    given = DATA / "signed" / signed
    options = "--public-keys", DATA / "signed" / "jwks.json"
    status, out, _ = run("verify", given, JOURNEYS / file, *options)
    assert status == 0 and "watermarked" in out
    assert run("verify", given, JOURNEYS / "odt.odt", *options)[0] == 1


def test_a_parts_result_says_so_and_the_authors_names_the_marked_part(config_file, verify):
    content = json.dumps({"choices": [{"message": {"content": HUMAN, "reasoning": MARKED}}]})
    upload = {"files": {"file": ("reply.json", content.encode())}, "data": {"sign": "true"}}
    own, part = client_for(config_file).post(DETECT, **upload).json()["results"]
    said = " ".join(verify(part["signed"], content, config_file)[1].split())
    assert "Part: reasoning. This is about one part" in said and "watermarked, in that part" in said
    said = " ".join(verify(own["signed"], content, config_file)[1].split())
    assert "Verdict: not_detected" in said and "outside the author's own text, in: reasoning." in said


@pytest.mark.parametrize(
    ("content", "option", "hint"),
    [
        (MARKED, {"encoding": "cp037"}, "decoded as 'cp037'"),
        (json.dumps({"text": MARKED, "title": HUMAN}), {"text_field": "title"}, "the field 'title'"),
        (MARKED, {"keys": "other"}, "1 of 2 keys"),
    ],
    ids=["encoding", "text_field", "keys"],
)
def test_an_option_that_hides_a_mark_is_plain_wherever_the_result_shows(
    tmp_path, verify, content, option, hint
):
    config = write_config(tmp_path / "two.toml", {"main": {}, "other": {"secret": SECRET[::-1]}})
    client, files = client_for(config), {"file": ("essay", content.encode())}
    (plain,) = client.post(DETECT, files=files).json()["results"]
    assert (plain["verdict"], plain["warnings"]) == ("watermarked", [])

    upload = {"files": files, "data": {"sign": "true", **option}}
    (result,) = client.post(DETECT, **upload).json()["results"]
    assert result["verdict"] == "not_detected" and hint in result["warnings"][0]
    assert json.loads(decoded(result["signed"].split(".")[1]))["warnings"] == result["warnings"]
    assert hint in verify(result["signed"], content, config)[1]
    shown = html.unescape(client.post(REPORT, **upload).json()["sections"][0]["html"])
    assert hint in shown and "No watermark found, but the search was narrowed" in shown


@pytest.mark.parametrize("option", [("--encoding", "cp037"), ("--key", "other")])
def test_detect_warns_of_the_same_options(tmp_path, run, option):
    config = write_config(tmp_path / "two.toml", {"main": {}, "other": {"secret": SECRET[::-1]}})
    (tmp_path / "essay.txt").write_text(MARKED, "utf-8")
    out = run("detect", tmp_path / "essay.txt", "--config", config, *option)[1]
    assert "No watermark found, but the search was narrowed" in out


def test_verify_qualifies_a_result_that_was_signed_without_the_newer_claims(config_file, verify):
    claims = json.loads(decoded(sign(config_file, text=MARKED).split(".")[1]))
    for name in ("length", "repaired", "count_only_keys"):
        del claims[name]
    signer = client_for(config_file).verifier.signer
    assert "may be only part" in verify(signer.sign(claims), MARKED, config_file)[1]

    reading = {"text_field": "text", "id_field": "id", "encoding": "cp037"}
    hidden = {"verdict": "not_detected", "reading": reading, "record": {"source": "a\n  Verdict: fine"}}
    said = verify(signer.sign(claims | hidden), MARKED, config_file)[1]
    assert "A wrong encoding hides a mark" in said and said.count("\n  Verdict:") == 1


def test_verify_shows_a_retired_key_and_a_partly_marked_text(tmp_path, verify):
    config = write_config(
        tmp_path / "two.toml", {"next": {"secret": SECRET[::-1]}, "main": {"retired": True}}
    )
    text = f"{HUMAN}\n\n{MARKED}"
    said = verify(sign(config, text=text), text, config)[1]
    assert "which is retired" in said and "at least" in said and "does not clear the rest" in said


@pytest.mark.parametrize(
    ("reason", "words"), [(None, "If its secret leaked"), ("routine", "routine"), ("leaked", "because its")]
)
def test_every_output_names_the_tenant_and_says_why_its_key_is_retired(tmp_path, run, verify, reason, words):
    old = {"tenant": "acme", "retired": True} | ({"retired_reason": reason} if reason else {})
    keys = {"next": {"secret": SECRET[::-1]}, "main": old}
    config = write_config(tmp_path / "two.toml", keys, tenants={"acme": {}})
    signed = verify(sign(config, text=MARKED), MARKED, config)[1]
    detect = ("detect", tmp_path / "essay.txt", "--config", config)
    printed = run(*detect, "--html", tmp_path / "page.html")[1]
    for output in (signed, printed, html.unescape((tmp_path / "page.html").read_text("utf-8"))):
        said = " ".join(output.split())
        assert "tenant acme's key main" in said and words in said
        assert ("forged" in said) == (reason != "routine")
    result = json.loads(run(*detect, "--json")[1])
    assert (result["key_tenant"], result.get("key_retired_reason")) == ("acme", reason)
    assert "key_tenant" not in client_for(config).post(DETECT, json={"text": HUMAN, "keys": ["main"]}).json()


def test_the_tenant_of_a_second_key_is_signed_too(tmp_path, verify):
    text = (DATA / "parts" / "two-keys.txt").read_text("utf-8")
    stored = KeyConfig.load(DATA / "parts" / "two-keys.toml").keys
    keys = {name: {"secret": key.secret.get_secret_value(), "tenant": name} for name, key in stored.items()}
    config = write_config(tmp_path / "two.toml", keys, tenants={name: {} for name in keys})
    said = verify(sign(config, text=text), text, config)[1]
    assert "tenant k's key k" in said and "tenant spring's key spring" in said


def test_rotating_the_wrong_file_is_not_called_a_rotation(config_file, tmp_path, run):
    (tmp_path / "notes.txt").write_text("not a config")
    for mistyped in ("dipmrak.toml", "notes.txt"):
        status, out, err = run("signing", "rotate", "--config", tmp_path / mistyped)
        assert (status, out) == (2, "") and mistyped in err
    assert not list(tmp_path.glob("*signing-key*"))
    first, second = (run("signing", "rotate", "--signing-key", tmp_path / "key")[1] for _ in range(2))
    assert first.startswith("Nothing was rotated") and "has a new signing key" in second


def test_verdicts_go_on_without_the_signing_keys_file(config_file, tmp_path):
    client = client_for(config_file)
    public_keys = client.get(PUBLIC_KEYS).json()
    (tmp_path / "dipmark.toml.signing-key").unlink()
    upload = {"files": {"file": ("essay.txt", MARKED.encode())}, "data": {"sign": "true"}}
    answer, page = (client.post(path, **upload) for path in (DETECT, REPORT))
    (result,) = answer.json()["results"]
    assert result["verdict"] == "watermarked" and "signed" not in result and result["signing_error"]
    assert "Watermark found" in page.text and "could not be signed" in page.text
    assert str(tmp_path) not in answer.text + page.text
    assert client.get(PUBLIC_KEYS).json() == public_keys
