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
from dipmark_vllm.keys.config import KeyConfig, RetiredReason, config_path
from dipmark_vllm.scheme.watermark import SchemeName

_FOLLOW = "Servers that read this config follow within 10 seconds."
_HEADINGS = {
    "key_id": "key",
    "state": "state",
    "tenant": "tenant",
    "scheme": "scheme",
    "key_fingerprint": "fingerprint",
    "activated_at": "activated",
    "retired_at": "retired",
    "retired_reason": "reason",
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
            "retired_reason": key.retired_reason,
        }
        for key_id, key in loaded.keys.items()
    ]
    print_rows(rows, _HEADINGS, as_json)


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat().replace("+00:00", "Z")


@keys.command("add", help="Add a key on standby. You can then give it to detectors before it marks anything.")
@keys.command("rotate", help="Add a key and make it active. Text marked with the old key is still detected.")
def new_key(
    context: typer.Context,
    config: ConfigOption = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", show_default="each active key's", help="Hub name or path of the model."
        ),
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add a key only for this tenant.")
    ] = None,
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
    added = add_keys(config_path(config), source, key, activate=rotates)
    if rotates:
        print(f"{_keys_are(added)} new and active. Give the config to every detector. {_FOLLOW}")
    else:
        them, which = ("it", added[0]) if len(added) == 1 else ("them", "--new")
        print(
            f"{_keys_are(added)} on standby. Once every detector has {them}, "
            f"run `dipmark keys activate {which}`."
        )


def _keys_are(key_ids: list[str]) -> str:
    return f"Key {key_ids[0]} is" if len(key_ids) == 1 else f"Keys {', '.join(key_ids)} are"


@keys.command()
def activate(
    key_id: Annotated[str | None, typer.Argument(metavar="ID", hidden=True)] = None,
    config: ConfigOption = None,
    new: Annotated[
        bool,
        typer.Option("--new", help="Instead of ID, activate the latest new key of each model and tenant."),
    ] = False,
) -> None:
    """Make a standby key the one that marks its model's text."""
    from dipmark_vllm.keys.edits import activate_key, activate_new_keys

    if new == (key_id is not None):
        raise DipmarkError("Give either a key's id or --new.")
    if key_id is None:
        activated = activate_new_keys(config_path(config))
    else:
        activate_key(config_path(config), key_id)
        activated = [key_id]
    print(f"{_keys_are(activated)} active. {_FOLLOW}")


@keys.command()
def retire(
    named: Annotated[list[str] | None, typer.Argument(metavar="ID", hidden=True)] = None,
    config: ConfigOption = None,
    reason: Annotated[
        RetiredReason | None,
        typer.Option(
            help="Why the key is retired. Unless it is routine, verdicts warn that the mark may be forged."
        ),
    ] = None,
    replaced: Annotated[
        bool, typer.Option("--replaced", help="Instead of ID, retire every standby key that was once active.")
    ] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Retire the key even if it is active, as when its model is no longer served."
        ),
    ] = False,
) -> None:
    """Stop keys from marking, or record why they were retired. Their marks are still detected."""
    from dipmark_vllm.keys.edits import replaced_keys, retire_key

    if replaced == bool(named):
        raise DipmarkError("Give either the ids of keys or --replaced.")
    key_ids = named or replaced_keys(KeyConfig.load(config))
    if not key_ids:
        raise DipmarkError("No key on standby was once active. `dipmark keys list` shows the ids to name.")
    retire_key(config_path(config), *key_ids, reason=reason, force=force)
    print(f"{_keys_are(key_ids)} retired. {_FOLLOW}")
    if reason is None:
        print("Until a key is retired with --reason routine, verdicts warn that its mark may be forged.")


@keys.command()
def repair(
    tokenizer: Annotated[str, typer.Option(metavar="MODEL", help="Hub name or path of the model you serve.")],
    config: ConfigOption = None,
    revision: RevisionOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Replace a saved tokenizer that was converted wrongly. The keys' secrets do not change."""
    from dipmark_vllm.keys.edits import repair_keys
    from dipmark_vllm.keys.tokenizers.loading import Source

    repaired = repair_keys(config_path(config), Source(tokenizer, Path(), revision, trust_remote_code))
    print(f"These keys have a fresh copy of the tokenizer: {', '.join(repaired)}.")
    print("Give the config and its tokenizers/ to every detector.")


def register(app: typer.Typer) -> None:
    app.add_typer(keys, name="keys")
