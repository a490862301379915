"""Whether this vLLM has the logits processor interface that we know. It must import under any vLLM."""

import dataclasses
from importlib import import_module
from typing import Any

_INTERFACE = "vllm.v1.worker.gpu.sample.logits_processor"
_NEEDED = {
    "LogitsProcessor": ["validate_params", "add_request", "apply_staged_writes", "apply"],
    "LogitsProcRequestState": [
        "device",
        "max_num_reqs",
        "vocab_size",
        "all_token_ids",
        "prompt_len",
        "total_len",
    ],
    "LogitsContext": ["expanded_idx_mapping", "idx_mapping_np", "expanded_local_pos", "input_ids", "pos"],
}


def missing_interface() -> list[str]:
    """The parts of vLLM's logits processor interface that we use and this vLLM lacks."""
    try:
        interface = import_module(_INTERFACE)
    except ImportError:
        return [_INTERFACE]
    missing = []
    for name, members in _NEEDED.items():
        owner: Any = getattr(interface, name, None)
        present = set(dir(owner))
        if dataclasses.is_dataclass(owner):
            present |= {field.name for field in dataclasses.fields(owner)}
        missing += [f"{name}.{member}" for member in members if member not in present]
    return missing


def inert_processor() -> type:
    """A do-nothing subclass of whichever base class this vLLM checks for."""
    try:
        base = import_module(_INTERFACE).LogitsProcessor
    except (ImportError, AttributeError):
        base = import_module("vllm.v1.sample.logits_processor").LogitsProcessor
    methods: dict[str, Any] = dict.fromkeys(
        [*base.__abstractmethods__, "add_request"], lambda *_, **__: False
    )
    methods.update(__init__=lambda *_, **__: None, apply=lambda _, logits, *__, **___: logits)
    return type("InertProcessor", (base,), methods)
