"""`dipmark signing`: the key that signs the verifier's results."""

import json
from pathlib import Path

import typer

from dipmark_vllm.cli.options import ConfigOption, SigningKeyOption
from dipmark_vllm.cli.verifier import require_verifier_extra

signing = typer.Typer(no_args_is_help=True, help="Make and rotate the key that signs results.")


@signing.command()
def rotate(config: ConfigOption = None, signing_key: SigningKeyOption = None) -> None:
    """Make a new signing key. Earlier public keys stay in the file, so their results stay checkable."""
    file = _key_file(config, signing_key)
    from dipmark_vllm.verifier.signing import rotate_key

    rotate_key(file)
    print(f"{file} has a new signing key. Verifiers that read this file use it at once.")


@signing.command("public-keys")
def public_keys(config: ConfigOption = None, signing_key: SigningKeyOption = None) -> None:
    """Print the public keys, as /.well-known/jwks.json gives them."""
    file = _key_file(config, signing_key)
    from dipmark_vllm.verifier.signing import Signer

    print(json.dumps(Signer(file).public_keys()))


def _key_file(config: Path | None, named: Path | None) -> Path:
    require_verifier_extra()
    from dipmark_vllm.keys.config import config_path
    from dipmark_vllm.verifier.signing import default_key_file

    return named or default_key_file(config_path(config))


def register(app: typer.Typer) -> None:
    app.add_typer(signing, name="signing")
