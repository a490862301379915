"""The commands that tenants and analysts have in common."""

from typing import TYPE_CHECKING, Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.keys.config import Analyst, Tenant, config_path

if TYPE_CHECKING:
    from dipmark_vllm.keys.holders import Section

NameArgument = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]

ACCESS_HEADINGS = {"state": "state", "api_keys": "API keys"}


def access_columns(holder: Tenant | Analyst) -> dict[str, str | int]:
    """`api_keys` counts those that are valid."""
    if holder.revoked:
        return {"state": "revoked", "api_keys": 0}
    return {"state": "allowed", "api_keys": len(holder.api_key_sha256)}


def show_api_key(name: str, api_key: str) -> None:
    """The key alone goes to standard output, so that a script can capture it."""
    typer.echo(
        f"This is the API key of {name}. Only its digest is stored, so it cannot be shown again.", err=True
    )
    print(api_key)


def add_common_commands(app: typer.Typer, section: "Section") -> None:
    @app.command()
    def renew(
        name: NameArgument,
        config: ConfigOption = None,
        keep_old: Annotated[
            bool, typer.Option("--keep-old", help="Leave the earlier API keys valid.")
        ] = False,
    ) -> None:
        """Print a new API key, which replaces the earlier ones."""
        from dipmark_vllm.keys import holders

        show_api_key(name, holders.renew(config_path(config), section, name, keep_old=keep_old))

    @app.command()
    def revoke(name: NameArgument, config: ConfigOption = None) -> None:
        """Refuse all requests from NAME, until you run `renew`."""
        from dipmark_vllm.keys import holders

        holders.revoke(config_path(config), section, name)
        print(f"{name} is revoked. Servers that read this config follow within 10 seconds.")
