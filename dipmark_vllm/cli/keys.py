"""`dipmark keys`: list, add, activate, rotate and retire keys."""

import json
from typing import Annotated

import typer

from dipmark_vllm.cli.keygen import KeyIdOption, SecretFileOption
from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.keys.config import KeyConfig, config_path
from dipmark_vllm.scheme.watermark import SchemeName

TokenizerOption = Annotated[
    str | None,
    typer.Option(metavar="MODEL", show_default="each active key's", help="Hub name or path of the model."),
]
SchemeOption = Annotated[
    SchemeName | None, typer.Option(show_default="the active key's", help="The new key's scheme.")
]
KeyArgument = Annotated[str, typer.Argument(metavar="ID", help="A key's id.")]

keys = typer.Typer(no_args_is_help=True, help="List, rotate and retire the keys of a key config.")


@keys.command("list")
def list_keys(
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a key.")] = False,
) -> None:
    """Show each key's state and fingerprint, but not its secret."""
    loaded = KeyConfig.load(config)
    rows = [
        {
            "key_id": key_id,
            "state": "active" if key_id in loaded.active else "retired" if key.retired else "standby",
            "scheme": key.scheme,
            "key_fingerprint": key.fingerprint,
            "tokenizer": key.tokenizer,
        }
        for key_id, key in loaded.keys.items()
    ]
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
        return
    width = max(map(len, ["key", *loaded.keys]))
    for key_id, state, scheme, fingerprint, tokenizer in [
        ("key", "state", "scheme", "fingerprint", "tokenizer"),
        *(row.values() for row in rows),
    ]:
        shown = tokenizer if tokenizer.isprintable() else ascii(tokenizer)
        print(f"{key_id:{width}}  {state:7}  {scheme:7}  {fingerprint:16}  {shown}")


@keys.command()
def rotate(
    config: ConfigOption = None,
    tokenizer: TokenizerOption = None,
    scheme: SchemeOption = None,
    key_id: KeyIdOption = None,
    secret_file: SecretFileOption = None,
) -> None:
    """Add a key and make it active. The key that it replaces still detects."""
    from dipmark_vllm.keys.edits import NewKey, add_keys

    for added in add_keys(config_path(config), tokenizer, NewKey(key_id, scheme, secret_file), activate=True):
        print(f"Key {added} is new and active.")
    print("Give the config to every detector, then restart the servers.")


@keys.command()
def add(
    config: ConfigOption = None,
    tokenizer: TokenizerOption = None,
    scheme: SchemeOption = None,
    key_id: KeyIdOption = None,
    secret_file: SecretFileOption = None,
) -> None:
    """Add a key on standby, so that detectors can have it before it marks anything."""
    from dipmark_vllm.keys.edits import NewKey, add_keys

    for added in add_keys(
        config_path(config), tokenizer, NewKey(key_id, scheme, secret_file), activate=False
    ):
        print(f"Key {added} is on standby. Once every detector has it, run `dipmark keys activate {added}`.")


@keys.command()
def activate(key_id: KeyArgument, config: ConfigOption = None) -> None:
    """Make a standby key the one that marks its model's text."""
    from dipmark_vllm.keys.edits import activate_key

    activate_key(config_path(config), key_id)
    print(f"Key {key_id} is active. Servers use it once they restart.")


@keys.command()
def retire(
    key_id: KeyArgument,
    config: ConfigOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Retire an active key, whose model is no longer served.")
    ] = False,
) -> None:
    """Stop a key from marking. It still detects, and verdicts say that it is retired."""
    from dipmark_vllm.keys.edits import retire_key

    retire_key(config_path(config), key_id, force=force)
    print(f"Key {key_id} is retired. Servers refuse it once they restart.")


def register(app: typer.Typer) -> None:
    app.add_typer(keys, name="keys")
