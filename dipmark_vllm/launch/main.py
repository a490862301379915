"""`vllm serve`, through vLLM's own parser, with our defaults under the user's flags and YAML."""

import json
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from dipmark_vllm.connection import local_url
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.launch.device import CPU_MODEL, CPU_SETTINGS, GPU_WORKER
from dipmark_vllm.plugin.variables import AUDIT_LOG_VARIABLE

_NO_MODEL = ""


def parse(device: str, arguments: Sequence[str]) -> tuple[Any, Namespace]:
    """vLLM's `serve` subcommand, and the arguments for it."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    command = ServeSubcommand()
    parser = FlexibleArgumentParser(prog="dipmark")
    serve_parser = command.subparser_init(parser.add_subparsers(dest="subparser"))
    defaults = {"model": CPU_MODEL, **CPU_SETTINGS} if device == "cpu" else {"model": _NO_MODEL}
    serve_parser.set_defaults(host="127.0.0.1", **defaults)
    try:
        args = parser.parse_args(["serve", *arguments])
    except (ValueError, OSError) as error:
        raise DipmarkError(f"vLLM cannot read its arguments: {error}") from None

    args.model = args.model_tag or args.model
    if args.model == _NO_MODEL:
        raise DipmarkError("Name the model to serve: dipmark serve MODEL")
    if device == "cpu" and args.worker_cls == GPU_WORKER:
        raise DipmarkError("These settings name the GPU's worker class, and no GPU is visible.")
    if args.grpc and os.environ.get(AUDIT_LOG_VARIABLE):
        raise DipmarkError("--audit-log needs the HTTP server, because --grpc loads no endpoint plugin.")
    # That executor takes no worker but vLLM's own, so there the entry point marks by itself.
    checkpoints = "cuda_checkpoint" in str(args.distributed_executor_backend)
    if device == "cuda" and args.worker_cls == "auto" and not checkpoints:
        args.worker_cls = GPU_WORKER
    return command, args


def greeting(device: str, args: Namespace) -> str:
    opening = f"Starting vLLM{' on the CPU, which is slow' if device == 'cpu' else ''}."
    if args.headless or args.grpc or args.uds:
        return opening
    url = local_url(args.host, args.port, "https" if args.ssl_certfile else "http")
    story = {
        "model": (args.served_model_name or [args.model])[0],
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "max_tokens": 100,
    }
    return (
        f"{opening} Once it is up, try:\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(story))}\n"
    )


def main(device: str, *arguments: str) -> None:
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args

    cli_env_setup()
    import_module("dipmark_vllm.plugin.endpoints")  # vLLM would skip it with a log line, if that failed
    try:
        command, args = parse(device, arguments)
    except DipmarkError as error:
        print(f"dipmark: {error}", file=sys.stderr)
        sys.exit(2)
    print(greeting(device, args), flush=True)
    configure_logging_from_args(args)
    command.validate(args)
    command.cmd(args)


if __name__ == "__main__":
    main(*sys.argv[1:])
