"""vLLM's server as if dipmark-vllm were not installed, for the benchmarks to compare with.

vLLM loads every installed logits processor, so this hides our entry points. An engine's process imports its
parent's main module again, and so they are hidden there too.
"""

import sys
from importlib import metadata

from dipmark_vllm.launch.main import main

_installed = metadata.entry_points


def _without_ours(**selection: str) -> object:
    points = _installed(**selection)
    if not selection.get("group", "").startswith("vllm."):
        return points
    return metadata.EntryPoints(point for point in points if not point.module.startswith("dipmark_vllm"))


if __name__ in ("__main__", "__mp_main__"):
    metadata.entry_points = _without_ours

if __name__ == "__main__":
    device, *arguments = sys.argv[1:]
    main("other" if device == "cuda" else device, *arguments)  # "other" keeps vLLM's own worker
