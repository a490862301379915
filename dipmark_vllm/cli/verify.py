"""`dipmark verify`: check a signed result, offline."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dipmark_vllm.cli.verifier import require_verifier_extra
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError

if TYPE_CHECKING:
    from dipmark_vllm.detect.result import OtherKey


def verify(
    result: Annotated[Path, typer.Argument(metavar="RESULT", hidden=True)],
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", hidden=True),
    ],
    public_keys: Annotated[
        Path,
        typer.Option(metavar="FILE", help="The verifier's /.well-known/jwks.json, from a source you trust."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the claims as JSON.")] = False,
) -> None:
    """Check that a verifier signed this result about this very file. Exits 1 if it did not.

    RESULT is the signed result, a .jws file. FILE is the file that it is about, or the archive that
    contained that file.
    """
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
    """A result that was signed by an earlier release may lack some claims."""
    from dipmark_vllm.report import choices, wording

    reading = claims.get("reading", {})
    warnings = choices.warnings_for(claims["verdict"], claims["warnings"], choices.reading_warnings(reading))
    is_marked = claims["verdict"] == "watermarked"
    record = dict(claims["record"])
    part = record.pop("part", None)
    verdict = claims["verdict"] + (", in that part" if part else "")
    marked_parts = claims.get("marked_parts")
    lines = {
        "Signed by": claims["iss"],
        "Signed at": f"{datetime.fromtimestamp(claims['iat'], UTC):%Y-%m-%d %H:%M:%S} UTC",
        "Technique": claims["technique"],
        "Record": ", ".join(f"{name} {value}" for name, value in record.items()),
        "Part": part and f"{part}. {wording.NOT_THE_AUTHORS}",
        "Read with": ", ".join(f"{name} {value!r}" for name, value in reading.items() if value is not None),
        "Verdict": verdict + (", with warnings" if warnings else ""),
        "Warnings": " ".join(warnings),
        "Marked": is_marked and _marked_part(claims),
        "Excluded": claims.get("excluded") and _excluded(claims["excluded"]),
        "Elsewhere": marked_parts and wording.marked_elsewhere(marked_parts),
        "Key": is_marked and wording.best_key(_key(claims)),
        "Other keys": " ".join(wording.other_key(_key(key)) for key in claims.get("other_keys") or ()),
        "p-value": f"{claims['p_value']:.3g}, against a threshold of {claims['threshold']:g}",
        "Keys tried": f"{', '.join(claims['keys_tried'])}; the best fit is {claims['key_id']}",
        "Method": claims["method"] + (f", with {claims['model']}" if claims["model"] else ""),
        "No model": ", ".join(claims.get("count_only_keys") or ()),
        "Repaired": claims.get("repaired") and wording.REPAIRED,
        "Prompt": claims["prompt_sha256"] and f"the one with the SHA-256 {claims['prompt_sha256']}",
    }
    # A line break in a record's name must not pass for a line of ours.
    shown = [f"  {name + ':':12}{' '.join(value.split())}" for name, value in lines.items() if value]
    caveat = wording.MARK_MEANS if is_marked else wording.NO_MARK_MEANS
    return "\n".join(["The signature is valid, and it is about this file.", *shown, caveat])


def _key(claim: dict[str, Any]) -> "OtherKey":
    from dipmark_vllm.detect.result import OtherKey

    return OtherKey(**{name: claim[name] for name in OtherKey.__slots__ if name in claim})


def _marked_part(claims: dict[str, Any]) -> str:
    from dipmark_vllm.report import wording

    spans = [(start, end) for start, end in claims["passages"]]
    places = [f"{start:,} to {end:,}" for start, end in spans]
    if claims.get("other_keys"):
        places = [f"{place} (key {key})" for place, key in zip(places, claims["passage_keys"], strict=True)]
    if "length" not in claims:
        return f"at least offsets {', '.join(places)}, which may be only part of the text"
    offsets = f" Offsets: {', '.join(places)}, of {claims['length']:,}." if places else ""
    return wording.location(spans, claims["length"]) + offsets


def _excluded(claim: dict[str, Any]) -> str:
    from dipmark_vllm.detect.result import Excluded
    from dipmark_vllm.report import wording

    excluded = Excluded(claim["sha256"], claim["opening"], claim["spans"])
    places = ", ".join(f"{start:,} to {end:,}" for start, end in excluded.spans)
    offsets = places and f" Offsets: {places}."
    return f"{wording.exclusion(excluded)}{offsets} The excluded text has the SHA-256 {excluded.sha256}."


def register(app: typer.Typer) -> None:
    app.command()(verify)
