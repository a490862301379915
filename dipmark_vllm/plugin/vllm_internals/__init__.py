"""Every part of vLLM that the plugin uses beyond its interface. A new vLLM is checked against this folder.

Outside it, the plugin touches only what vLLM gives to plugins: the logits processor's interface, sampling
parameters, outputs and configs. tests/test_layout.py holds it to that.

    interface   whether this vLLM has the logits processor interface that we know
    process     what any of vLLM's processes needs: limits, the tokenizer, and the engine that is asking
    routes      the HTTP routes, by who may use them
    server      the API process: its engine client, its middleware and its stored responses
    worker      the worker, its ranks and its memory
    sampler     the sampler's state
    drafting    the speculator
    rig         the sampler and its verification of drafts, without a model around them

Four files outside the plugin import vLLM too. They start it, stand in for its CPU build, or borrow a tool:
launch/main.py, launch/cpu_worker.py, measure/bench/load_generator.py and keys/tokenizers/conversion.py.
"""

import inspect
from collections.abc import Callable
from typing import Any

from dipmark_vllm.errors import DipmarkError


class VllmChanged(DipmarkError):
    """This vLLM is not as we know it. The caller falls back, or lets this stop the server."""

    def __init__(self, difference: str) -> None:
        super().__init__(f"This vLLM differs from 0.36, which DiPmark was written for: {difference}.")


def require_members(owner: Any, *names: str) -> None:
    if lacking := [name for name in names if not hasattr(owner, name)]:
        raise VllmChanged(f"its {type(owner).__name__} lacks {', '.join(lacking)}")


def require_parameters(method: Callable[..., Any], names: str, *, may_have_more: bool = False) -> None:
    """`names` are those that we pass or receive by position, in their order."""
    expected = names.split()
    actual = [name for name in inspect.signature(method).parameters if name != "self"]
    compared = actual[: len(expected)] if may_have_more else actual
    if compared != expected:
        raise VllmChanged(f"{method.__qualname__} takes ({', '.join(actual)})")
