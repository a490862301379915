"""`dipmark keys`: list, add, activate, rotate and retire keys."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.cli.keygen import (
    DetectorModelOption,
    KeyIdOption,
    RevisionOption,
    SecretFileOption,
    TrustOption,
    stored_model,
)
from dipmark_vllm.cli.listing import JsonRowsOption, print_rows
from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, config_path
from dipmark_vllm.scheme.watermark import SchemeName

KeyArgument = Annotated[str, typer.Argument(metavar="ID", hidden=True)]

_FOLLOW = "Servers that read this config follow within 10 seconds."
_HEADINGS = {
    "key_id": "key",
    "state": "state",
    "tenant": "tenant",
    "scheme": "scheme",
    "key_fingerprint": "fingerprint",
    "activated_at": "activated",
    "retired_at": "retired",
    "tokenizer": "tokenizer",
}

keys = typer.Typer(no_args_is_help=True, help="List, rotate and retire the keys of a key config.")


@keys.command("list")
def list_keys(config: ConfigOption = None, as_json: JsonRowsOption = False) -> None:
    """Show each key's state and fingerprint, but not its secret."""
    loaded = KeyConfig.load(config)
    states = loaded.states()
    rows = [
        {
            "key_id": key_id,
            "state": states[key_id],
            "scheme": key.scheme,
            "key_fingerprint": key.fingerprint,
            "tokenizer": key.tokenizer,
            "tenant": key.tenant,
            "activated_at": _time(key.activated_at),
            "retired_at": _time(key.retired_at),
        }
        for key_id, key in loaded.keys.items()
    ]
    print_rows(rows, _HEADINGS, as_json)


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat().replace("+00:00", "Z")


@keys.command("add", help="Add a key on standby. Detectors can then have it before it marks anything.")
@keys.command("rotate", help="Add a key and make it active. The key that it replaces still detects.")
def new_key(
    context: typer.Context,
    config: ConfigOption = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", show_default="each active key's", help="Hub name or path of the model."
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Only for this tenant.")] = None,
    scheme: Annotated[
        SchemeName | None, typer.Option(show_default="the active key's", help="The new key's scheme.")
    ] = None,
    key_id: KeyIdOption = None,
    secret_file: SecretFileOption = None,
    detector_model: DetectorModelOption = None,
    revision: RevisionOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    from dipmark_vllm.keys.edits import NewKey, add_keys
    from dipmark_vllm.keys.tokenizers.loading import Source

    if revision and tokenizer is None:
        raise DipmarkError("--revision goes with --tokenizer.")
    source = None if tokenizer is None else Source(tokenizer, Path(), revision, trust_remote_code)
    key = NewKey(key_id, scheme, secret_file, tenant, stored_model(detector_model))
    rotates = context.info_name == "rotate"
    for added in add_keys(config_path(config), source, key, activate=rotates):
        if rotates:
            print(f"Key {added} is new and active. Give the config to every detector. {_FOLLOW}")
        else:
            print(
                f"Key {added} is on standby. Once every detector has it, run `dipmark keys activate {added}`."
            )


@keys.command()
def activate(key_id: KeyArgument, config: ConfigOption = None) -> None:
    """Make a standby key the one that marks its model's text."""
    from dipmark_vllm.keys.edits import activate_key

    activate_key(config_path(config), key_id)
    print(f"Key {key_id} is active. {_FOLLOW}")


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
    print(f"Key {key_id} is retired. {_FOLLOW}")


@keys.command()
def repair(
    tokenizer: Annotated[str, typer.Option(metavar="MODEL", help="Hub name or path of the model you serve.")],
    config: ConfigOption = None,
    revision: RevisionOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Replace a wrongly converted tokenizer in the keys of a model. Their secrets stay."""
    from dipmark_vllm.keys.edits import repair_keys
    from dipmark_vllm.keys.tokenizers.loading import Source

    repaired = repair_keys(config_path(config), Source(tokenizer, Path(), revision, trust_remote_code))
    print(f"These keys have a fresh copy of the tokenizer: {', '.join(repaired)}.")
    print("Give the config and its tokenizers/ to every detector.")


def register(app: typer.Typer) -> None:
    app.add_typer(keys, name="keys")
