"""The process with which `dipmark serve` starts vLLM's own server."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.launch.device import CPU_ENVIRONMENT, find_device
from dipmark_vllm.plugin.variables import ray_variables

_DEFAULT_PLUGIN_GROUPS = ("general", "io_processor", "platform", "stat_logger")
_ONLY_IF_NAMED = {"lora_hf_hub_resolver"}  # it downloads adapters, so vLLM keeps it off until it is named


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]


def plan_launch(
    config: Path,
    arguments: Sequence[str],
    plugins: Sequence[str] = ("dipmark",),
    environment: Mapping[str, str] = os.environ,
) -> Launch:
    """`arguments` are those of `vllm serve`.

    A new process reads them, as vLLM needs its environment first.
    """
    device = find_device(environment)
    return Launch(
        [sys.executable, "-m", "dipmark_vllm.launch.main", device, *arguments],
        {
            "VLLM_NO_USAGE_STATS": "1",
            **(CPU_ENVIRONMENT if device == "cpu" else {}),
            **environment,
            **ray_variables(environment),
            CONFIG_VARIABLE: str(config.absolute()),
            "VLLM_PLUGINS": ",".join(dict.fromkeys([*_plugins_in_use(environment), *plugins])),
        },
    )


def _plugins_in_use(environment: Mapping[str, str]) -> list[str]:
    """Naming ours in VLLM_PLUGINS hides every plugin that is not named, so name those too."""
    if "VLLM_PLUGINS" in environment:
        return [name for name in environment["VLLM_PLUGINS"].split(",") if name]
    installed = metadata.entry_points()
    points = [
        point for kind in _DEFAULT_PLUGIN_GROUPS for point in installed.select(group=f"vllm.{kind}_plugins")
    ]
    return [point.name for point in points if point.name not in _ONLY_IF_NAMED]
