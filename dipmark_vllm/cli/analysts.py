"""`dipmark analysts`: the people who may ask the verifier."""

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
from dipmark_vllm.keys.config import DEFAULT_TEXTS_PER_HOUR, KeyConfig, config_path

analysts = typer.Typer(no_args_is_help=True, help="Give and revoke API keys for the verifier.")


@analysts.command()
def add(
    name: NameArgument,
    config: ConfigOption = None,
    texts_per_hour: Annotated[
        int, typer.Option(min=1, metavar="N", help="Its rate limit.")
    ] = DEFAULT_TEXTS_PER_HOUR,
) -> None:
    """Add an analyst, and print the API key. From then on, the verifier needs one on loopback too."""
    from dipmark_vllm.keys.holders import add_analyst

    show_api_key(name, add_analyst(config_path(config), name, texts_per_hour))


@analysts.command("list")
def list_analysts(config: ConfigOption = None, as_json: JsonRowsOption = False) -> None:
    """Show each analyst's rate limit, and how many API keys are valid."""
    rows = [
        {"analyst": name, "texts_per_hour": analyst.texts_per_hour, **access_columns(analyst)}
        for name, analyst in KeyConfig.load(config).analysts.items()
    ]
    print_rows(rows, {"analyst": "analyst", "texts_per_hour": "texts an hour", **ACCESS_HEADINGS}, as_json)


add_common_commands(analysts, "analysts")


def register(app: typer.Typer) -> None:
    app.add_typer(analysts, name="analysts")
