"""Several processes on one key config, and `vllm run-batch`."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from dipmark_vllm import Detector
from dipmark_vllm.launch.device import CPU_ENVIRONMENT, CPU_SETTINGS
from tests.server import serving

pytestmark = pytest.mark.slow


def test_data_parallel_replicas_behind_two_api_servers_require_the_mark(tiny):
    model, config = tiny
    environment = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    with serving(
        config("required"), model, "--data-parallel-size", 2, "--api-server-count", 2, **environment
    ) as server:

        def complete(rank, **extra):
            headers, body = {"X-data-parallel-rank": str(rank)}, {"ignore_eos": True, **extra}
            create = server.client.completions.create
            return (
                create(model=server.model, prompt="w5", extra_headers=headers, extra_body=body)
                .choices[0]
                .text
            )

        first = [complete(rank) for rank in (0, 1)]  # replicas must not share their unseeded noise
        with ThreadPoolExecutor(8) as pool:
            texts = first + list(pool.map(complete, [0, 1] * 4))
        for fields, cause in [
            ({"watermarking": False}, "watermarking=false"),
            ({"top_k": 1}, "top_k=1"),
            ({"use_beam_search": True}, "beam search"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                complete(0, **fields)
        assert all(server.metric("vllm:generation_tokens_total", engine=rank) for rank in "01")
        assert server.metric("dipmark_requests_total", outcome="marked") == 10
    assert len(set(texts)) == 10
    results = Detector.from_config(server.config).detect_many(texts)
    assert {(result.verdict, result.key_id) for result in results} == {("watermarked", "main")}


def test_run_batch_follows_the_toggle_under_default_off(tiny, tmp_path):
    model, config = tiny[0], tiny[1]("default-off")
    body = {
        "model": str(model),
        "messages": [{"role": "user", "content": "w5"}],
        "max_tokens": 20,
        "ignore_eos": True,
    }
    lines = [
        {
            "custom_id": str(seed),
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {**body, "seed": seed, **toggle},
        }
        for seed, toggle in enumerate([{}, {"watermarking": True}, {"watermarking": False}])
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags = [f"--{name}" if value is None else f"--{name}={value}" for name, value in CPU_SETTINGS.items()]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "run-batch", "--model", model, *flags]
    environment = {**os.environ, **CPU_ENVIRONMENT, "DIPMARK_CONFIG": str(config)}
    subprocess.run([*command, "-i", "in.jsonl", "-o", "out.jsonl"], cwd=tmp_path, env=environment, check=True)

    replies = sorted(
        map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda r: r["custom_id"]
    )
    texts = [reply["response"]["body"]["choices"][0]["message"]["content"] for reply in replies]
    assert [
        result.verdict == "watermarked" for result in Detector.from_config(config).detect_many(texts)
    ] == [False, True, False]
