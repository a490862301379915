"""The one way in which the tests and the benchmarks tell that they will run on a GPU."""

import os
from importlib.util import find_spec

NO_GPU = "Torch sees no GPU, or TRITON_INTERPRET or VLLM_TARGET_DEVICE asks for the CPU."


def has_gpu() -> bool:
    asks_for_cpu = os.environ.get("TRITON_INTERPRET") == "1" or os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    if asks_for_cpu or find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()
