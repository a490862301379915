"""The command line and environment with which `dipmark serve` starts vLLM's own server."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import CONFIG_VARIABLE

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
CPU_SETTINGS = {
    "worker-cls": "dipmark_vllm.launch.cpu_worker.Worker",
    "dtype": "float32",
    "enforce-eager": None,
    "compilation-config": '{"custom_ops": ["none"]}',
    "kernel-config": '{"enable_jit_warmup": false}',  # the interpreter has nothing to compile
    "max-model-len": "auto",
    "max-num-seqs": "16",
    "kv-cache-memory-bytes": "500000000",
}
_CUDA_SETTINGS = {"worker-cls": "dipmark_vllm.plugin.worker.Worker"}
_DEFAULT_PLUGIN_GROUPS = ("general", "io_processor", "platform", "stat_logger")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]
    model: str  # the name that requests use
    url: str
    on_cpu: bool


def plan_launch(
    config: Path,
    arguments: Sequence[str],
    vllm_config: Path | None = None,
    plugins: Sequence[str] = ("dipmark",),
    environment: Mapping[str, str] = os.environ,
) -> Launch:
    """`arguments` are those of `vllm serve`. They and `vllm_config` win over every default of ours."""
    is_cuda_wheel = _is_cuda_wheel()
    on_cpu = is_cuda_wheel and not _has_cuda_device(environment)
    given = {**_file_settings(vllm_config), **_flag_settings(arguments)}
    positional = [] if not arguments or arguments[0].startswith("-") else [arguments[0]]
    model = positional[0] if positional else given.get("model")
    if model is None:
        if not on_cpu:
            raise DipmarkError("Name the model to serve: dipmark serve MODEL")
        model, arguments = CPU_MODEL, [CPU_MODEL, *arguments]

    defaults = {"host": "127.0.0.1", **(CPU_SETTINGS if on_cpu else _CUDA_SETTINGS if is_cuda_wheel else {})}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    for name, value in defaults.items():
        if name not in given and f"no-{name}" not in given:
            command += [f"--{name}"] if value is None else [f"--{name}", value]
    if vllm_config:
        command += ["--config", str(vllm_config)]

    host = str(given.get("host", "127.0.0.1"))
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    served_name = given.get("served-model-name") or model
    return Launch(
        command,
        {
            "VLLM_NO_USAGE_STATS": "1",
            **(CPU_ENVIRONMENT if on_cpu else {}),
            **environment,
            CONFIG_VARIABLE: str(config.absolute()),
            "VLLM_PLUGINS": ",".join(dict.fromkeys([*_plugins_in_use(environment), *plugins])),
        },
        str(served_name[0] if isinstance(served_name, list) else served_name),
        f"{'https' if 'ssl-certfile' in given else 'http'}://{host}:{given.get('port', 8000)}",
        on_cpu,
    )


def _flag_settings(arguments: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for word, following in zip(arguments, [*arguments[1:], None], strict=False):
        if word.startswith("-"):
            flag, equals, value = word.lstrip("-").partition("=")
            name = flag.partition(".")[0].replace("_", "-")
            settings["compilation-config" if name == "cc" else name] = value if equals else following
    return settings


def _file_settings(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    import yaml

    try:
        settings = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise DipmarkError(f"Cannot read the vLLM config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise DipmarkError(f"The vLLM config {path} must map flags to values.")
    return {str(name).replace("_", "-"): value for name, value in settings.items()}


def _plugins_in_use(environment: Mapping[str, str]) -> list[str]:
    """Naming ours in VLLM_PLUGINS hides every plugin that is not named, so name those too."""
    if "VLLM_PLUGINS" in environment:
        return [name for name in environment["VLLM_PLUGINS"].split(",") if name]
    installed = metadata.entry_points()
    return [
        point.name
        for kind in _DEFAULT_PLUGIN_GROUPS
        for point in installed.select(group=f"vllm.{kind}_plugins")
    ]


def _is_cuda_wheel() -> bool:
    try:
        build = metadata.version("vllm").partition("+")[2]
    except metadata.PackageNotFoundError:
        raise DipmarkError("Serving needs vLLM: install dipmark-vllm with its extra `serve`.") from None
    return not any(other in build for other in ("cpu", "rocm", "xpu", "tpu"))


def _has_cuda_device(environment: Mapping[str, str]) -> bool:
    import pynvml

    if environment.get("CUDA_VISIBLE_DEVICES") == "" or environment.get("VLLM_TARGET_DEVICE") == "cpu":
        return False
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount() > 0
    except pynvml.NVMLError:
        return False
