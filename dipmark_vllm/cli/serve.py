"""`dipmark serve`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.cli.options import (
    AuditSecretOption,
    ConfigOption,
    NoModelOption,
    SigningKeyOption,
    audit_secret_file,
)
from dipmark_vllm.errors import DipmarkError


def serve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL] [VLLM FLAGS]", hidden=True),
    ] = None,
    config: ConfigOption = None,
    vllm_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="vLLM's own YAML config.", show_default=False)
    ] = None,
    audit_log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Append a line of JSON to this file for each reply.", show_default=False
        ),
    ] = None,
    audit_fingerprints: Annotated[
        bool,
        typer.Option(
            "--audit-fingerprints", help="Log each reply's fingerprints, for `dipmark audit --find`."
        ),
    ] = False,
    audit_secret: AuditSecretOption = None,
    keyed_drafts: Annotated[
        bool | None,
        typer.Option(
            help="Apply the watermark to speculative drafts too, which is the default.", show_default=False
        ),
    ] = None,
    detector: Annotated[
        bool,
        typer.Option("--detector", help="Also serve POST /v1/watermark/detect, which uses the served model."),
    ] = False,
    no_model: NoModelOption = False,
    signing_key: SigningKeyOption = None,
) -> None:
    """Start vLLM's OpenAI server with the watermark on.

    It binds to 127.0.0.1 unless --host says otherwise. Without a GPU it runs on the CPU, and MODEL
    defaults to SmolLM2-135M-Instruct. Any flag of `vllm serve` is passed on.
    """
    from dipmark_vllm.audit.fingerprints import Fingerprinter
    from dipmark_vllm.audit.log import AuditLog
    from dipmark_vllm.keys.config import KeyConfig, config_path
    from dipmark_vllm.launch.plan import plan_launch
    from dipmark_vllm.plugin import variables

    # These fail in a moment, where vLLM would take a minute.
    KeyConfig.load(config)
    if audit_log:
        AuditLog(audit_log)
    if (no_model or signing_key) and not detector:
        raise DipmarkError("--no-model and --signing-key go with --detector.")
    if audit_secret and not audit_fingerprints:
        raise DipmarkError("--audit-secret goes with --audit-fingerprints.")
    if audit_fingerprints:
        if not (audit_log or os.environ.get(variables.AUDIT_LOG_VARIABLE)):
            raise DipmarkError("--audit-fingerprints goes with --audit-log.")
        audit_secret = audit_secret_file(audit_secret, config)
        Fingerprinter.load_or_create(audit_secret)

    settings = {
        variables.AUDIT_LOG_VARIABLE: audit_log and audit_log.absolute(),
        variables.AUDIT_SECRET_VARIABLE: audit_secret and audit_secret.absolute(),
        variables.KEYED_DRAFTS_VARIABLE: None if keyed_drafts is None else str(int(keyed_drafts)),
        variables.NO_MODEL_VARIABLE: int(no_model),
        variables.SIGNING_KEY_VARIABLE: signing_key and signing_key.absolute(),
    }
    environment = {**os.environ, **{name: str(value) for name, value in settings.items() if value}}
    plugins = ["dipmark", "dipmark_detector"] if detector else ["dipmark"]
    yaml_flag = ["--config", str(vllm_config)] if vllm_config else []
    launch = plan_launch(config_path(config), [*(arguments or []), *yaml_flag], plugins, environment)
    os.execve(launch.command[0], launch.command, launch.environment)


def register(app: typer.Typer) -> None:
    app.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})(serve)
