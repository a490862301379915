"""`dipmark verify`: check a signed result, offline."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from dipmark_vllm.cli.verifier import require_verifier_extra
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError


def verify(
    result: Annotated[Path, typer.Argument(metavar="RESULT", help="The signed result: a .jws file.")],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The text or file that it is said to be about.")
    ],
    public_keys: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The verifier's /.well-known/jwks.json, from a source you trust."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the claims as JSON.")] = False,
) -> None:
    """Check that a verifier signed this result about this very file. Exits 1 if it did not."""
    require_verifier_extra()
    from dipmark_vllm.verifier.signing import BadSignature, verified_claims

    try:
        key_set = json.loads(public_keys.read_bytes())
    except ValueError:
        raise DipmarkError(f"{public_keys} is not JSON, as /.well-known/jwks.json is.") from None
    signed = result.read_text("utf-8-sig", "replace").strip()
    try:
        claims = verified_claims(signed, key_set, file.read_bytes())
    except BadSignature as error:
        print(printable(f"NOT VALID. {error}"), file=sys.stderr)
        raise typer.Exit(1) from None
    print(json.dumps(claims) if as_json else printable(_describe(claims)))


def _describe(claims: dict[str, Any]) -> str:
    lines = {
        "Signed by": claims["iss"],
        "Signed at": f"{datetime.fromtimestamp(claims['iat'], UTC):%Y-%m-%d %H:%M:%S} UTC",
        "Technique": claims["technique"],
        "Record": ", ".join(f"{name} {value}" for name, value in claims["record"].items()),
        "Verdict": claims["verdict"],
        "p-value": f"{claims['p_value']:.3g}, against a threshold of {claims['threshold']:g}",
        "Keys tried": f"{', '.join(claims['keys_tried'])}; the best fit is {claims['key_id']}",
        "Method": claims["method"] + (f", with {claims['model']}" if claims["model"] else ""),
        "Prompt": claims["prompt_sha256"] and f"the one with the SHA-256 {claims['prompt_sha256']}",
        "Warnings": " ".join(claims["warnings"]),
    }
    shown = [f"  {name + ':':12}{value}" for name, value in lines.items() if value]
    return "\n".join(["The signature is valid, and it is about this file.", *shown])


def register(app: typer.Typer) -> None:
    app.command()(verify)
