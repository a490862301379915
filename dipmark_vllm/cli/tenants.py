"""`dipmark tenants`: clients that have a key and a policy of their own."""

from collections import defaultdict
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
from dipmark_vllm.keys.config import KeyConfig, Policy, config_path

tenants = typer.Typer(no_args_is_help=True, help="Give clients their own key, policy and API key.")


@tenants.command()
def add(
    name: NameArgument,
    config: ConfigOption = None,
    policy: Annotated[
        Policy | None,
        typer.Option(show_default="the config's", help="The policy for this tenant's requests."),
    ] = None,
    shared_key: Annotated[
        bool,
        typer.Option(
            "--shared-key", help="Use the shared watermark key, instead of making one for this tenant."
        ),
    ] = False,
) -> None:
    """Add a tenant with its own watermark key, and print its API key.

    Once the config has a tenant, every client needs an API key.
    """
    from dipmark_vllm.keys.holders import add_tenant

    api_key, key_ids = add_tenant(config_path(config), name, policy, own_key=not shared_key)
    for key_id in key_ids:
        typer.echo(f"Key {key_id} is new and active. Give the config to every detector.", err=True)
    show_api_key(name, api_key)


@tenants.command()
def probe(
    name: NameArgument,
    config: ConfigOption = None,
    keep_old: Annotated[
        bool, typer.Option("--keep-old", help="Keep the tenant's earlier probe keys valid.")
    ] = False,
) -> None:
    """Print an API key for testing a tenant, as `dipmark check` does.

    Requests with this API key get the tenant's policy and watermark key, but the audit log and the metrics
    count them separately. It replaces the tenant's earlier probe keys.
    """
    from dipmark_vllm.keys.holders import add_probe

    show_api_key(f"a probe of {name}", add_probe(config_path(config), name, keep_old=keep_old))


@tenants.command("list")
def list_tenants(config: ConfigOption = None, as_json: JsonRowsOption = False) -> None:
    """Show each tenant's policy, active keys and state."""
    loaded = KeyConfig.load(config)
    active_keys = defaultdict(list)
    for key_id in loaded.active:
        active_keys[loaded.keys[key_id].tenant].append(key_id)
    rows = [
        {
            "tenant": name,
            "policy": tenant.policy or loaded.policy,
            **access_columns(tenant),
            "active": " ".join(active_keys[name]) or None,
        }
        for name, tenant in loaded.tenants.items()
    ]
    print_rows(
        rows, {"tenant": "tenant", "policy": "policy", **ACCESS_HEADINGS, "active": "own key"}, as_json
    )


add_common_commands(tenants, "tenants")


def register(app: typer.Typer) -> None:
    app.add_typer(tenants, name="tenants")
