"""`dipmark check`: the canary."""

import json
from typing import Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption, ServedModelOption, UrlArgument
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError


def check(
    url: UrlArgument,
    config: ConfigOption = None,
    model: ServedModelOption = None,
    replies: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="Replies to each kind of request.")
    ] = 3,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, show_default="256, or 1024 for 'paper'", help="A reply's length."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", show_default="the server's", help="Of the replies.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Ask for the same replies each time.")] = None,
    completions: Annotated[bool, typer.Option("--completions", help="For a model that cannot chat.")] = False,
    rollout: Annotated[
        bool, typer.Option("--rollout", help="A new key is on its way, so one on standby may still mark.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86400, help="Seconds to wait for a reply.")
    ] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a check.")] = False,
) -> None:
    """Check that a server marks its replies and follows its policy. Exits 1 if it does not.

    URL is the server. Its API key goes in VLLM_API_KEY.
    """
    from dipmark_vllm.detect import Detector
    from dipmark_vllm.keys.config import KeyConfig
    from dipmark_vllm.measure.canary import Canary
    from dipmark_vllm.measure.client import Client

    if temperature is not None and not 0 <= temperature < float("inf"):
        raise DipmarkError("--temperature must be a number, and not negative.")
    keys = KeyConfig.load(config)
    detector = Detector.from_config(keys, model=False)
    passed = True
    with Client(url, model, timeout) as client:
        canary = Canary(
            client, keys, detector, replies, max_tokens, temperature, seed, not completions, rollout
        )
        for finding in canary.findings():
            line = f"{'ok' if finding.passed else 'FAILED':7} {finding.check:14} {finding.detail}"
            print(json.dumps(vars(finding)) if as_json else printable(line), flush=True)
            passed &= finding.passed
    raise typer.Exit(0 if passed else 1)


def register(app: typer.Typer) -> None:
    app.command()(check)
