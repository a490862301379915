"""The `dipmark` command. Each subcommand's module has `register(app)`."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError

COMMANDS = (
    "demo",
    "keygen",
    "keys",
    "serve",
    "tenants",
    "check",
    "audit",
    "bench",
    "capacity",
    "detect",
    "calibrate",
    "verifier",
    "analysts",
    "signing",
    "verify",
)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at Python's 700, imports alone set off a hundred collections


def build_app(commands: tuple[str, ...] = COMMANDS) -> typer.Typer:
    # Typer's own tracebacks can show local variables, which may hold a secret.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"max_content_width": 110},
    )

    @app.callback()
    def dipmark(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        """Watermark what vLLM generates, and detect the mark."""

    for command in commands:
        import_module(f"dipmark_vllm.cli.{command}").register(app)
    return app


def main() -> None:
    named = tuple(word for word in sys.argv[1:2] if word in COMMANDS)  # start-up pays for one command only
    if named == ("detect",):
        _tune_for_a_short_run()
    try:
        try:
            build_app(named or COMMANDS)(prog_name="dipmark")
        finally:
            sys.stdout.flush()
    except DipmarkError as error:
        _fail(str(error))
    except OSError as error:
        # What could not be written is dropped, or Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(f"{error.filename or 'Cannot write the output'}: {error.strerror}")


def _tune_for_a_short_run() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # detection multiplies no large matrices in NumPy
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python would search all that it imported for garbage, as it exits


def _fail(message: str) -> None:
    print(printable(f"dipmark: {message}"), file=sys.stderr)
    sys.exit(2)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"dipmark-vllm {version('dipmark-vllm')}")
        raise typer.Exit
