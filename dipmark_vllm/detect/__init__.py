"""From text to evidence. Nothing here imports torch or vLLM."""

from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.detect.result import Detection, Passage

__all__ = ["Detection", "Detector", "Passage"]
