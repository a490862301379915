"""`dipmark check`: the canary."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption, ServedModelOption, UrlArgument
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, Policy

if TYPE_CHECKING:
    from dipmark_vllm.measure.canary import Finding


def check(
    url: UrlArgument,
    config: ConfigOption = None,
    verifier: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Use this verifier instead of a key config. Its API key goes in DIPMARK_API_KEY.",
        ),
    ] = None,
    probes: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Check the tenants in this folder. Each file has a tenant's name and holds its probe key.",
        ),
    ] = None,
    tenant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The tenant that VLLM_API_KEY belongs to, behind a gateway."),
    ] = None,
    policy: Annotated[
        Policy | None,
        typer.Option(show_default="the config's", help="The policy that the server should follow."),
    ] = None,
    model: ServedModelOption = None,
    replies: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=64, help="How many replies to ask for, for each kind of request."
        ),
    ] = 3,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, show_default="256, or 1024 for 'paper'", help="The longest reply, in tokens."
        ),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", show_default="the server's", help="The sampling temperature.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Ask for the same replies each time.")] = None,
    completions: Annotated[
        bool, typer.Option("--completions", help="Use /v1/completions, for a model with no chat template.")
    ] = False,
    rollout: Annotated[
        bool, typer.Option("--rollout", help="Also accept a standby key, while you roll out a new one.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86400, help="Seconds to wait for a reply.")
    ] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each check.")] = False,
) -> None:
    """Check that a server marks its replies and follows its policy. Exits 1 if it does not.

    URL is the server, or a gateway in front of it. Its API key goes in VLLM_API_KEY.
    """
    from dipmark_vllm.measure.canary import Canary, left_out
    from dipmark_vllm.measure.client import Client
    from dipmark_vllm.measure.probes import probes_in
    from dipmark_vllm.measure.reference import Reference

    if temperature is not None and not 0 <= temperature < float("inf"):
        raise DipmarkError("--temperature must be a number, and not negative.")
    if verifier and config:
        raise DipmarkError("Give --verifier or --config, not both.")
    callers = probes_in(probes, tenant)
    reference = (
        Reference.from_verifier(verifier) if verifier else Reference.from_config(KeyConfig.load(config))
    )
    settings = replies, max_tokens, temperature, seed, not completions, rollout
    findings = []
    for probe in callers:
        with Client(url, model, timeout, probe) as client:
            for finding in Canary(client, reference, *settings, probe.tenant, policy).findings():
                _show(finding, as_json)
                findings.append(finding)
    for finding in left_out(reference, {each.tenant for each in findings}):
        _show(finding, as_json)
    raise typer.Exit(0 if all(each.passed for each in findings) else 1)


def _show(finding: "Finding", as_json: bool) -> None:
    word = "unseen" if not finding.seen else "ok" if finding.passed else "FAILED"
    whose = f"{finding.tenant}: " if finding.tenant else ""
    line = f"{word:7} {finding.check:14} {whose}{finding.detail}"
    print(json.dumps(vars(finding)) if as_json else printable(line), flush=True)


def register(app: typer.Typer) -> None:
    app.command()(check)
