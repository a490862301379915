"""`dipmark verifier`: detection as an HTTP service."""

import socket
from importlib.util import find_spec
from typing import Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.errors import DipmarkError


def verifier(
    config: ConfigOption = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs $DIPMARK_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8100,
    allow_tokens: Annotated[
        bool,
        typer.Option(
            "--allow-tokens", help="Let clients ask for per-token evidence, which discloses key bits."
        ),
    ] = False,
) -> None:
    """Serve detection over HTTP, with a page to paste text into, so that analysts need no secret."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise DipmarkError("The verifier needs dipmark-vllm with the extra `verifier`.")
    import uvicorn

    from dipmark_vllm.detect import Detector
    from dipmark_vllm.verifier.client import API_KEY_VARIABLE, api_key, is_loopback
    from dipmark_vllm.verifier.service import verifier_app

    if not api_key() and not is_loopback(host):
        raise DipmarkError(
            f"An open detector helps people scrub the mark. Set {API_KEY_VARIABLE} to serve on {host!r}."
        )
    detector = Detector.from_config(config)
    detector.detect("Load SciPy before the first request.")
    server = uvicorn.Config(verifier_app(detector, api_key(), allow_tokens), log_level="warning")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise DipmarkError(f"Cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(
        f"The verifier is at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}",
        flush=True,
    )
    uvicorn.Server(server).run([listener])


def register(app: typer.Typer) -> None:
    app.command()(verifier)
