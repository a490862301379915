"""A distribution-preserving text watermark for vLLM, and its detector."""

from typing import TYPE_CHECKING, Any

from dipmark_vllm.errors import DipmarkError

if TYPE_CHECKING:
    from dipmark_vllm.detect import Detector

__all__ = ["Detector", "DipmarkError"]


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this package, and none of them should pay for the detector.
    if name == "Detector":
        from dipmark_vllm.detect import Detector

        return Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
