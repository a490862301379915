"""The engine of `vllm bench serve`, as a child process that answers each job with its replies.

That command takes many seconds to start and cannot set a field per request. This starts once for a whole
sweep.
"""

import asyncio
import json
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from dipmark_vllm.child import Parent

_received: ContextVar[list[str]] = ContextVar("received")  # the events of this task's request


def main() -> None:
    parent = Parent()

    from vllm.benchmarks import serve
    from vllm.benchmarks.lib import endpoint_request_func as requests
    from vllm.utils.gc_utils import freeze_gc_heap

    outputs: dict[str, tuple[Any, list[str]]] = {}

    # vLLM keeps a reply's text but not its token ids, so the events are kept, to parse after the clock stops.
    class RecordingHandler(requests.StreamedResponseHandler):
        def add_chunk(self, chunk_bytes: bytes) -> list[str]:
            events = super().add_chunk(chunk_bytes)
            _received.get().extend(events)
            return events

    async def send(request_func_input: Any, session: Any, pbar: Any = None) -> Any:
        _received.set([])
        output = await requests.async_request_openai_completions(request_func_input, session, pbar)
        outputs[request_func_input.request_id] = output, _received.get()
        return output

    requests.StreamedResponseHandler = RecordingHandler
    requests.ASYNC_REQUEST_FUNCS["openai"] = send
    freeze_gc_heap()

    def answers_to(job: dict[str, Any], _: bytes) -> Iterator[dict[str, Any]]:
        samples = [
            serve.SampleRequest(
                body.pop("prompt"), 0, body["max_tokens"], request_id=uuid.uuid4().hex, request_overrides=body
            )
            for body in job["bodies"]
        ]
        result = asyncio.run(serve.benchmark(**_arguments(job, samples), task_type=serve.TaskType.GENERATION))
        replies = [_reply(*outputs.pop(sample.request_id), sample.expected_output_len) for sample in samples]
        yield {"seconds": result["duration"], "replies": replies}

    parent.serve(answers_to)


def _arguments(job: dict[str, Any], samples: list[Any]) -> dict[str, Any]:
    unused = ("tokenizer", "logprobs", "lora_modules", "extra_headers", "extra_body")
    return dict.fromkeys(unused) | {
        "endpoint_type": "openai",
        "base_url": job["url"],
        "api_url": f"{job['url']}/v1/completions",
        "model_id": job["model"],
        "model_name": job["model"],
        "input_requests": samples,
        "max_concurrency": job["concurrency"],
        "request_rate": float("inf"),
        "burstiness": 1.0,
        "ignore_eos": True,
        "num_warmups": 0,
        "ready_check_timeout_sec": 0,
        "disable_tqdm": True,
        "profile": False,
        "selected_percentile_metrics": [],
        "selected_percentiles": [],
        "goodput_config_dict": {},
    }


def _reply(output: Any, events: list[str], length: int) -> dict[str, Any]:
    token_ids: list[int] = []
    if output.success:
        for event in events:
            if event.startswith("data: {"):
                for choice in json.loads(event.removeprefix("data: ")).get("choices") or []:
                    token_ids += choice.get("token_ids") or []
        error = None if len(token_ids) == length else f"{len(token_ids)} token ids in place of {length}"
    else:
        error = (output.error.strip() or "no reason given").splitlines()[-1]
    return {
        "error": error,
        "first_token_seconds": output.ttft,
        "seconds": output.latency,
        "token_ids": token_ids,
    }


if __name__ == "__main__":
    main()
