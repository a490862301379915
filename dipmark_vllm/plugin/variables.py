"""The names by which `dipmark serve` and vLLM's processes reach the plugin in each other."""

import os
from collections.abc import Mapping

from dipmark_vllm.keys.config import CONFIG_VARIABLE

AUDIT_LOG_VARIABLE = "DIPMARK_AUDIT_LOG"
AUDIT_SECRET_VARIABLE = "DIPMARK_AUDIT_SECRET_FILE"
KEYED_DRAFTS_VARIABLE = "DIPMARK_KEYED_DRAFTS"
SIGNING_KEY_VARIABLE = "DIPMARK_SIGNING_KEY"
NO_MODEL_VARIABLE = "DIPMARK_DETECTOR_NO_MODEL"

PROOF_METHOD = "dipmark_held_keys"  # by which the front end asks a worker which keys it holds

_RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def is_configured() -> bool:
    return bool(os.environ.get(CONFIG_VARIABLE))


def wants_keyed_drafts() -> bool:
    return os.environ.get(KEYED_DRAFTS_VARIABLE) != "0"


def ray_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """vLLM's Ray back end gives its workers only the variables that it is told to."""
    names = [*environment.get(_RAY_COPIES, "").split(","), CONFIG_VARIABLE, KEYED_DRAFTS_VARIABLE]
    return {_RAY_COPIES: ",".join(dict.fromkeys(filter(None, names)))}
