"""What vLLM's entry point loads, in every process of every generative model, with a key config or without.

Without one this must never stop vLLM, whatever its version, so the rest of the plugin is imported only
where the interface is the one we know.
"""

import os

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.plugin.variables import is_configured, ray_variables
from dipmark_vllm.plugin.vllm_internals.interface import inert_processor, missing_interface


def _load() -> type:
    missing = missing_interface()
    if missing and is_configured():
        raise DipmarkError(f"This vLLM cannot be watermarked: it lacks {', '.join(missing)}. Use vLLM 0.36.")
    if missing:
        return inert_processor()

    from dipmark_vllm.plugin.processor import DipmarkProcessor

    class EntryPoint(DipmarkProcessor):
        is_entry_point = True

    if is_configured():
        _prepare_process()
    return EntryPoint


def _prepare_process() -> None:
    """This also runs in set-ups that never construct a processor."""
    from vllm.platforms import current_platform

    from dipmark_vllm.plugin.engine.startup import refusal_to_start
    from dipmark_vllm.plugin.vllm_internals.process import hide_notice_of_no_watermark

    KeyConfig.load()  # a broken config stops vLLM at once
    if current_platform.uses_standalone_cpu_model_runner():
        raise refusal_to_start("vLLM's standalone CPU runner ignores logits processors; install Triton")
    os.environ.update(ray_variables(os.environ))
    hide_notice_of_no_watermark()


LogitsProcessor = _load()
