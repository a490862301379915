"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from dipmark_vllm.errors import DipmarkError

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", show_default="$DIPMARK_CONFIG", help="The key config."),
]
# Typer would list an argument with its Python type, so each is hidden, and its command's help describes it.
UrlArgument = Annotated[str, typer.Argument(metavar="URL", hidden=True)]
ServedModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="NAME", show_default="the first", help="Which of the server's models to use."
    ),
]
PlotOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Save a plot: .png, .svg or .pdf.")]

WithModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FOLDER|URL",
        show_default="the key's detector_model",
        help="Use this language model to find the mark in less text. A URL must be a running vLLM.",
    ),
]
NoModelOption = Annotated[bool, typer.Option("--no-model", help="Detect without a language model.")]
SigningKeyOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", show_default="CONFIG.signing-key", help="The file with the key that signs results."
    ),
]
AuditSecretOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        show_default="CONFIG.audit-secret",
        help="The file with the secret for the audit log's fingerprints.",
    ),
]


def model_choice(with_model: str | None, no_model: bool) -> str | Literal[False] | None:
    if with_model is not None and no_model:
        raise DipmarkError("Give --with-model or --no-model, not both.")
    return False if no_model else with_model


def audit_secret_file(named: Path | None, config: Path | None) -> Path:
    from dipmark_vllm.keys.config import config_path
    from dipmark_vllm.plugin.variables import AUDIT_SECRET_VARIABLE

    return Path(named or os.environ.get(AUDIT_SECRET_VARIABLE) or f"{config_path(config)}.audit-secret")
