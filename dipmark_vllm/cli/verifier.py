"""`dipmark verifier`: detection as an HTTP service."""

import socket
from importlib.util import find_spec
from typing import Annotated

import typer

from dipmark_vllm.cli.options import (
    ConfigOption,
    NoModelOption,
    SigningKeyOption,
    WithModelOption,
    model_choice,
)
from dipmark_vllm.errors import DipmarkError

_SHUTDOWN_SECONDS = 5  # that requests get to finish, after SIGTERM


def verifier(
    config: ConfigOption = None,
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs API keys."),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The port to listen on, or 0 for any free one.")
    ] = 8100,
    with_model: WithModelOption = None,
    no_model: NoModelOption = False,
    signing_key: SigningKeyOption = None,
    issuer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", show_default="from the key", help="The verifier's name in signed results."
        ),
    ] = None,
    allow_tokens: Annotated[
        bool,
        typer.Option(
            "--allow-tokens", help="Let clients ask for per-token evidence, which discloses key bits."
        ),
    ] = False,
) -> None:
    """Serve the detector as a web page and an HTTP API. Analysts then need no key config."""
    require_verifier_extra()
    import uvicorn

    from dipmark_vllm.connection import VERIFIER_KEY_VARIABLE, api_key_in, local_url
    from dipmark_vllm.keys.config import config_path
    from dipmark_vllm.models import open_model
    from dipmark_vllm.verifier.analysts import Door
    from dipmark_vllm.verifier.service import verifier_app
    from dipmark_vllm.verifier.state import Verifier, log_to_stderr, open_signer

    log_to_stderr()
    choice = model_choice(with_model, no_model)
    # It is opened once, however often the config changes.
    model = open_model(choice) if isinstance(choice, str) else choice
    door = Door(host, [api_key_in(VERIFIER_KEY_VARIABLE)])
    state = Verifier(config_path(config), door, model, allow_tokens=allow_tokens)
    state.signer = open_signer(config_path(config), signing_key, issuer)
    state.follow_config()

    listener = _listen(host, port)
    print(f"The verifier is at {local_url(host, listener.getsockname()[1])}", flush=True)
    settings = uvicorn.Config(
        verifier_app(state), log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    uvicorn.Server(settings).run([listener])


def require_verifier_extra() -> None:
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart", "jwt", "cryptography"))):
        raise DipmarkError("This command needs dipmark-vllm with the extra `verifier`.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise DipmarkError(f"Cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def register(app: typer.Typer) -> None:
    app.command()(verifier)
