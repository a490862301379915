"""What vLLM will run on, and the settings with which its CUDA wheel runs on a CPU."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from dipmark_vllm.errors import DipmarkError

Device = Literal["cuda", "cpu", "other"]  # "other" is one of vLLM's own builds, which is started as it is

GPU_WORKER = "dipmark_vllm.plugin.worker.Worker"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
CPU_SETTINGS: dict[str, Any] = {
    "worker_cls": "dipmark_vllm.launch.cpu_worker.Worker",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": '{"custom_ops": ["none"]}',
    "kernel_config": '{"enable_jit_warmup": false}',  # the interpreter has nothing to compile
    "max_model_len": "auto",
    "max_num_seqs": "16",
    "kv_cache_memory_bytes": "500000000",
}

_OTHER_BUILDS = ("cpu", "rocm", "xpu", "tpu")
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/proc/driver/nvidia"))


def find_device(environment: Mapping[str, str]) -> Device:
    """The CPU is for a machine that has no NVIDIA driver at all. A broken one stops the server."""
    try:
        build = metadata.version("vllm").partition("+")[2]
    except metadata.PackageNotFoundError:
        raise DipmarkError("Serving needs vLLM: install dipmark-vllm with its extra `serve`.") from None
    if any(other in build for other in _OTHER_BUILDS):
        return "other"
    target = environment.get("VLLM_TARGET_DEVICE")
    if target == "cpu":
        return "cpu"
    if environment.get("CUDA_VISIBLE_DEVICES") != "" and _has_driver():
        return "cuda"
    if target == "cuda":
        raise DipmarkError("VLLM_TARGET_DEVICE is cuda, and no GPU is visible. In Docker, pass --gpus.")
    return "cpu"


def _has_driver() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount() > 0:
            return True
        problem = "it reports no GPU"
    except pynvml.NVMLError as error:
        is_absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        if is_absent and not any(file.exists() for file in _DRIVER_FILES):
            return False
        problem = str(error)
    raise DipmarkError(
        f"The NVIDIA driver does not work: {problem}. To run on the CPU all the same, set "
        "VLLM_TARGET_DEVICE=cpu."
    )
