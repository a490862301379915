"""`dipmark keygen`: make a key config."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.keys.config import CONFIG_VARIABLE, Policy, config_path
from dipmark_vllm.scheme.watermark import SchemeName

DEFAULT_CONFIG = "dipmark.toml"

KeyIdOption = Annotated[
    str | None, typer.Option("--id", metavar="ID", show_default="year and month", help="The new key's id.")
]
SecretFileOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Keep the secret in this file. If the file exists, its secret is used."
    ),
]
RevisionOption = Annotated[
    str | None, typer.Option(metavar="REF", show_default="main", help="The hub's branch, tag or commit.")
]
TrustOption = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Allow a tokenizer that comes as the model's own code to run."),
]
DetectorModelOption = Annotated[
    str | None, typer.Option(metavar="NAME|FOLDER", help="A language model that detectors use by default.")
]


def stored_model(name: str | None) -> str | None:
    """A folder as it was typed would mean another one from the config's own folder."""
    return os.path.abspath(name) if name and os.path.isdir(name) else name


def keygen(
    tokenizer: Annotated[str, typer.Option(metavar="MODEL", help="Hub name or path of the model you serve.")],
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            show_default=f"${CONFIG_VARIABLE}, or ./{DEFAULT_CONFIG}",
            help="The file to write.",
        ),
    ] = None,
    scheme: Annotated[
        SchemeName, typer.Option(help="How text is marked. 'paper' needs several times more text to detect.")
    ] = "layered",
    policy: Annotated[Policy, typer.Option(help="Which requests are marked.")] = "default-on",
    key_id: KeyIdOption = None,
    secret_file: SecretFileOption = None,
    detector_model: DetectorModelOption = None,
    revision: RevisionOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Make a key config, and save the model's tokenizer beside it."""
    from dipmark_vllm.keys.edits import NewKey, create_config
    from dipmark_vllm.keys.tokenizers.loading import Source

    path = config_path(config or os.environ.get(CONFIG_VARIABLE) or DEFAULT_CONFIG)
    source = Source(tokenizer, Path(), revision, trust_remote_code)
    made = create_config(
        path, source, NewKey(key_id, scheme, secret_file, None, stored_model(detector_model)), policy
    )
    print(f"Wrote {path} with key {made.active[0]}, and its tokenizer under {made.folder / 'tokenizers'}.")
    print("Back them up, and keep the secret private: it can forge marks as well as detect them.")
    print(f"\n  export {CONFIG_VARIABLE}={shlex.quote(str(path.absolute()))}")


def register(app: typer.Typer) -> None:
    app.command()(keygen)
