"""Whom the canary asks as. Probes' API keys come from files, which no process list shows."""

from dataclasses import dataclass, field
from pathlib import Path

from dipmark_vllm.connection import VLLM_KEY_VARIABLE, api_key_in, checked_api_key
from dipmark_vllm.errors import DipmarkError

_LONGEST_KEY = 8192


@dataclass(frozen=True)
class Probe:
    tenant: str | None  # None leaves it to the server to say
    source: str  # the variable or the file that holds the key
    api_key: str = field(repr=False)


def probes_in(folder: Path | None, tenant: str | None) -> list[Probe]:
    """One for each file, and one for the environment's key if it is set or there is no other."""
    from_files = [] if folder is None else _from_files(folder)
    own = Probe(tenant, VLLM_KEY_VARIABLE, api_key_in(VLLM_KEY_VARIABLE))
    return [own, *from_files] if own.api_key or not from_files else from_files


def _from_files(folder: Path) -> list[Probe]:
    """Hidden names are passed over, as Kubernetes keeps its own among a Secret's files."""
    try:
        return [_from_file(file) for file in sorted(folder.iterdir()) if not file.name.startswith(".")]
    except OSError as error:
        raise DipmarkError(f"Cannot read the probes at {error.filename}: {error.strerror}.") from None


def _from_file(file: Path) -> Probe:
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        text = opened.read(_LONGEST_KEY + 1)
    if len(text) > _LONGEST_KEY or len(text.split()) != 1:
        raise DipmarkError(f"{file} must hold one API key, as `dipmark tenants probe` prints it.")
    return Probe(file.name, str(file), checked_api_key(text, str(file)))
