"""`dipmark serve`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption


def serve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [VLLM FLAGS]", help="Anything that `vllm serve` takes.", show_default=False
        ),
    ] = None,
    config: ConfigOption = None,
    vllm_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="vLLM's own YAML config.", show_default=False)
    ] = None,
    detector: Annotated[
        bool, typer.Option("--detector", help="Also serve POST /v1/watermark/detect; see docs/verifier.md.")
    ] = False,
) -> None:
    """Start vLLM's OpenAI server with the watermark on.

    It binds to 127.0.0.1 unless --host says otherwise. Without a GPU it runs on the CPU, and MODEL defaults to SmolLM2-135M-Instruct.
    """  # noqa: E501
    from dipmark_vllm.keys.config import KeyConfig, config_path
    from dipmark_vllm.launch.plan import plan_launch

    KeyConfig.load(config)  # fails in a moment, where vLLM would take a minute
    plugins = ["dipmark", "dipmark_detector"] if detector else ["dipmark"]
    launch = plan_launch(config_path(config), arguments or [], vllm_config, plugins)
    story = {
        "model": launch.model,
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "max_tokens": 100,
    }
    print(
        f"Starting vLLM{' on the CPU, which is slow' if launch.on_cpu else ''}. Once it is up, try:\n\n"
        f"  curl {launch.url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(story))}\n",
        flush=True,
    )
    os.execve(launch.command[0], launch.command, launch.environment)


def register(app: typer.Typer) -> None:
    app.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})(serve)
