"""The `dipmark` command. Each subcommand's module has `register(app)`."""

import sys
from importlib import import_module

import typer

from dipmark_vllm.errors import DipmarkError

COMMANDS = (
    "keygen",
    "keys",
    "serve",
    "demo",
    "check",
    "bench",
    "capacity",
    "detect",
    "calibrate",
    "verifier",
)


def build_app(commands: tuple[str, ...] = COMMANDS) -> typer.Typer:
    # Typer's own tracebacks can show local variables, which may hold a secret.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def dipmark() -> None:
        """Watermark what vLLM generates, and detect the mark."""

    for command in commands:
        import_module(f"dipmark_vllm.cli.{command}").register(app)
    return app


def main() -> None:
    named = tuple(word for word in sys.argv[1:2] if word in COMMANDS)  # start-up pays for one command only
    try:
        build_app(named or COMMANDS)(prog_name="dipmark")
    except DipmarkError as error:
        print(f"dipmark: {error}", file=sys.stderr)
        sys.exit(2)
