"""`dipmark analysts`: the people who may ask the verifier."""

import re
from typing import Annotated

import typer

from dipmark_vllm.cli.holders import (
    ACCESS_HEADINGS,
    NameArgument,
    access_columns,
    add_common_commands,
    show_api_key,
)
from dipmark_vllm.cli.listing import JsonRowsOption, print_rows
from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import DEFAULT_TEXTS_PER_HOUR, KeyConfig, RateLimit, config_path

_WHOLE_NUMBER = re.compile(r"\A[1-9][0-9]{0,17}\Z")

analysts = typer.Typer(no_args_is_help=True, help="Give, limit and revoke API keys for the verifier.")


@analysts.command()
def add(
    name: NameArgument,
    config: ConfigOption = None,
    texts_per_hour: Annotated[
        str, typer.Option(metavar="N|unlimited", help="How many texts the analyst may check in an hour.")
    ] = str(DEFAULT_TEXTS_PER_HOUR),
) -> None:
    """Add an analyst, and print their API key.

    Once the config has an analyst, the verifier asks for an API key even on loopback.
    """
    from dipmark_vllm.keys.holders import add_analyst

    show_api_key(name, add_analyst(config_path(config), name, _rate_limit(texts_per_hour)))


@analysts.command()
def limit(
    name: NameArgument,
    texts_per_hour: Annotated[str, typer.Argument(metavar="N|unlimited", hidden=True)],
    config: ConfigOption = None,
) -> None:
    """Set an analyst's rate limit to N texts an hour, or lift it. The API key stays as it is."""
    from dipmark_vllm.keys.holders import set_rate_limit

    rate_limit = _rate_limit(texts_per_hour)
    set_rate_limit(config_path(config), name, rate_limit)
    print(f"{name} may now check {rate_limit} texts an hour. Running verifiers follow at once.")


@analysts.command("list")
def list_analysts(config: ConfigOption = None, as_json: JsonRowsOption = False) -> None:
    """Show each analyst's rate limit, and how many API keys are valid."""
    rows = [
        {"analyst": name, "texts_per_hour": analyst.texts_per_hour, **access_columns(analyst)}
        for name, analyst in KeyConfig.load(config).analysts.items()
    ]
    print_rows(rows, {"analyst": "analyst", "texts_per_hour": "texts an hour", **ACCESS_HEADINGS}, as_json)


add_common_commands(analysts, "analysts")


def _rate_limit(typed: str) -> RateLimit:
    if typed == "unlimited":
        return "unlimited"
    if not _WHOLE_NUMBER.match(typed):
        raise DipmarkError("A rate limit is a whole number from 1 up, or the word unlimited.")
    return int(typed)


def register(app: typer.Typer) -> None:
    app.add_typer(analysts, name="analysts")
