"""The environment variables through which `dipmark serve` reaches the plugin in every process of vLLM."""

from collections.abc import Mapping

AUDIT_LOG_VARIABLE = "DIPMARK_AUDIT_LOG"
KEYED_DRAFTS_VARIABLE = "DIPMARK_KEYED_DRAFTS"
SIGNING_KEY_VARIABLE = "DIPMARK_SIGNING_KEY"
NO_MODEL_VARIABLE = "DIPMARK_DETECTOR_NO_MODEL"

_RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def ray_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """vLLM's Ray back end gives its workers only the variables that it is told to."""
    names = [*environment.get(_RAY_COPIES, "").split(","), "DIPMARK_CONFIG", KEYED_DRAFTS_VARIABLE]
    return {_RAY_COPIES: ",".join(dict.fromkeys(filter(None, names)))}
