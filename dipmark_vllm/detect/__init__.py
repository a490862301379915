"""From text to verdict: readings, tokens, a statistic's scores, evidence, and the verdict.

Nothing here does I/O, or imports torch, vLLM or a web framework.
"""

from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.detect.exclusion import Exclusion
from dipmark_vllm.detect.result import Detection, Passage
from dipmark_vllm.detect.texts import Document, Pool

__all__ = ["Detection", "Detector", "Document", "Exclusion", "Passage", "Pool"]
