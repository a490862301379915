"""Loading a checkpoint's weights in Transformers, on a GPU if they fit there."""

import logging
from typing import Any

import torch
import transformers

from dipmark_vllm.errors import DipmarkError

_REMEDY = "Serve it with vLLM and pass --with-model its URL, or name a smaller model with the same tokenizer."

_logger = logging.getLogger(__name__)


def load(location: str, name: str) -> tuple[Any, Any]:
    """The tokenizer and the network. The checkpoint's own code is never run."""
    transformers.utils.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # each loader has errors of its own
        raise _failure(name, error) from None
    try:
        return tokenizer, _on_gpu(location, config, name) or _network(location, config, "cpu")
    except Exception as error:
        is_quantised = any(
            getattr(part, "quantization_config", None) for part in (config, config.get_text_config())
        )
        if is_quantised:
            raise _failure(name, f"it is quantised in a way that cannot run here ({error})") from None
        raise _failure(name, error) from None


def _on_gpu(location: str, config: Any, name: str) -> Any | None:
    if not torch.cuda.is_available():
        return None
    try:
        return _network(location, config, "cuda")
    except RuntimeError as error:
        if "out of memory" not in str(error):  # CUDA's own error has no class of its own
            raise
    torch.cuda.empty_cache()
    _logger.warning(
        "The GPU has no room for the model %s, so it runs on the CPU, which is slower. "
        "If vLLM serves it, pass --with-model that server's URL.",
        name,
    )
    return None


def _network(location: str, config: Any, device: str) -> Any:
    network, report = _loader(config).from_pretrained(
        location, dtype=fastest_dtype(device), trust_remote_code=False, output_loading_info=True
    )
    if missing := report["missing_keys"]:  # Transformers would run them with random values
        raise DipmarkError(f"Transformers finds no weights in it for {min(missing)}")
    return network.to(device).eval()


def _loader(config: Any) -> Any:
    """A model that also takes pictures reads a text alone as its language model would."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    takes_pictures = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if takes_pictures and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    raise DipmarkError(f"Transformers cannot run its type, {config.model_type}, as a language model")


def fastest_dtype(device: str) -> torch.dtype | str:
    if device == "cuda":
        return "auto"
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if is_native else torch.float32


def _failure(name: str, cause: object) -> DipmarkError:
    return DipmarkError(f"Cannot load the model {name}: {str(cause).strip().rstrip('.')}. {_REMEDY}")
