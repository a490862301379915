"""`lint-imports` checks the direction of our own imports. This checks those of vLLM."""

import ast
from pathlib import Path

import dipmark_vllm

PLUGIN_INTERFACE = {
    "vllm",
    "vllm.config",
    "vllm.exceptions",
    "vllm.logger",
    "vllm.platforms",
    "vllm.sampling_params",
    "vllm.v1.worker.gpu.sample.logits_processor",
}


def test_the_plugin_reaches_vllms_private_parts_through_one_module():
    imported = set()
    for file in (Path(dipmark_vllm.__file__).parent / "plugin").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert {name for name in imported if name.partition(".")[0] == "vllm"} == PLUGIN_INTERFACE
