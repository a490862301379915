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

    if rotate_key(file):
        print(f"{file} has a new signing key. Verifiers that read this file use it at once.")
    else:
        print(
            f"Nothing was rotated, because there was no {file}. It now holds a first signing key. "
            "A key in any other file stays in force."
        )


@signing.command("public-keys")
def public_keys(config: ConfigOption = None, signing_key: SigningKeyOption = None) -> None:
    """Print the public keys, as /.well-known/jwks.json gives them."""
    file = _key_file(config, signing_key)
    from dipmark_vllm.verifier.signing import Signer

    print(json.dumps(Signer(file).public_keys()))


def _key_file(config: Path | None, named: Path | None) -> Path:
    require_verifier_extra()
    from dipmark_vllm.keys.config import KeyConfig, config_path, read_config_text
    from dipmark_vllm.verifier.signing import default_key_file

    if named:
        return named
    path = config_path(config)
    file = default_key_file(path)
    # Beside a mistyped config, a new key would leave the real one in force.
    text = read_config_text(path)
    if not file.exists():  # otherwise a broken config must not hold up a rotation
        KeyConfig.parse(text, path)
    return file


def register(app: typer.Typer) -> None:
    app.add_typer(signing, name="signing")
