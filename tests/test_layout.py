"""`lint-imports` checks the direction of our own imports. This checks what we use of vLLM."""

import ast
import importlib
from functools import cache
from pathlib import Path

import pytest

import dipmark_vllm

SOURCE = Path(dipmark_vllm.__file__).parent
INTERNALS = SOURCE / "plugin" / "vllm_internals"
INTERFACE_MODULES = {
    "vllm",
    "vllm.config",
    "vllm.exceptions",
    "vllm.logger",
    "vllm.platforms",
    "vllm.sampling_params",
    "vllm.v1.worker.gpu.sample.logits_processor",
}
# The types that vLLM gives to plugins, and those of other libraries that the plugin handles.
PUBLIC = {
    "vllm": "SamplingParams RequestOutput CompletionOutput",
    "vllm.sampling_params": "RequestOutputKind",
    "vllm.logprobs": "Logprob",
    "vllm.config": "VllmConfig ModelConfig CacheConfig ParallelConfig SpeculativeConfig",
    "vllm.v1.worker.gpu.sample.logits_processor": "LogitsContext LogitsProcRequestState",
    "builtins": "str bytes list dict set",
    "asyncio": "Task Event",
    "concurrent.futures": "Future",
    "queue": "SimpleQueue",
    "threading": "Thread",
    "pathlib": "Path",
    "numpy": "ndarray finfo",
    "numpy.random": "Generator",
    "torch": "Tensor device",
    "pydantic": "BaseModel",
    "prometheus_client": "Counter Gauge Histogram",
    "starlette.datastructures": "MutableHeaders",
}
ALSO_PUBLIC = {
    "runner_type",  # a config sets it as it is built
    *("gpu", "np"),  # how the interface's tensors are read
    *("info", "warning", "warning_once", "error", "exception"),
    *(
        "outputs",
        "prompt_logprobs",
        "tiny",
        "apply_chat_template",
        "load_model",
        "__module__",
        "__qualname__",
    ),
}
REFLECTION = {"getattr", "setattr", "vars", "hasattr", "import_module"}
OWN_VALUES = {"params", "decided", "floor", "decision"}  # on which reflection is harmless


def nodes_in(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def modules_imported(nodes):
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return modules | {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}


def is_of_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


@cache
def known_names():
    """The fields that may be set, and all attributes that may be read."""
    nodes = nodes_in(SOURCE.rglob("*.py"))
    bodies = [line for node in nodes if isinstance(node, ast.ClassDef) for line in node.body]
    fields = {line.target.id for line in bodies if isinstance(line, ast.AnnAssign)}
    names = {line.name for line in bodies if isinstance(line, ast.FunctionDef | ast.AsyncFunctionDef)}
    names |= {line.targets[0].id for line in bodies if isinstance(line, ast.Assign)}
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    names |= {node.attr for node in stored if is_of_self(node)}
    for module, classes in PUBLIC.items():
        for owner in (getattr(importlib.import_module(module), name) for name in classes.split()):
            own_fields = set(getattr(owner, "__annotations__", ()))
            names |= {name for name in {*dir(owner), *own_fields} if not name.startswith("_")}
            fields |= own_fields if owner.__name__ == "SamplingParams" else set()
    return fields, names | fields | ALSO_PUBLIC | {"__init__"}


def reaches_into_vllm(source):
    """The expressions in `source` that use more of vLLM than it gives to plugins."""
    nodes = list(ast.walk(ast.parse(source)))
    fields, names = known_names()
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    found = [name for name in modules_imported(nodes) - INTERFACE_MODULES if name.split(".")[0] == "vllm"]
    found += modules_imported(nodes) & {"inspect", "logging"}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_of_a_module = ast.unparse(node).partition(".")[0] in imported
            is_replaced = isinstance(node.ctx, ast.Store) and not is_of_self(node)
            is_allowed = node.attr in fields if is_replaced else is_of_a_module or node.attr in names
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in REFLECTION:
            is_allowed = ast.unparse(node.args[0]) in OWN_VALUES
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_allowed = not node.value.startswith("/") or node.value == "/v1/watermark"
        else:
            continue
        if not is_allowed:
            found.append(ast.unparse(node))
    return found


@pytest.mark.slow
def test_the_plugin_reaches_vllms_private_parts_through_one_folder():
    files = [file for file in (SOURCE / "plugin").rglob("*.py") if not file.is_relative_to(INTERNALS)]
    found = {file.name: reaches_into_vllm(file.read_text()) for file in files}
    assert len(files) > 20 and {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "engine_client.generate = ours",
        "app.build_middleware_stack()",
        "self.__dict__.update(theirs)",
        "self.may_mask_logits[slot] = True",
        "speculator.draft_tokens[:count]",
        "getattr(runner, 'sampler')",
        "import logging",
        "from vllm.v1.worker.gpu_worker import Worker",
        "GUARDED = ['/invocations']",
    ],
)
def test_the_controls_are_caught(source):
    assert reaches_into_vllm(source)


def test_outside_the_plugin_only_these_files_import_vllm():
    files = [file for file in SOURCE.rglob("*.py") if not file.is_relative_to(SOURCE / "plugin")]
    importers = {
        file.relative_to(SOURCE).as_posix()
        for file in files
        if any(name.split(".")[0] == "vllm" for name in modules_imported(nodes_in([file])))
    }
    assert importers == {
        "launch/main.py",
        "launch/cpu_worker.py",
        "measure/bench/load_generator.py",
        "keys/tokenizers/conversion.py",
    }
