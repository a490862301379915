"""Several processes on one key config, and `vllm run-batch`."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.keys.edits import add_keys, retire_key
from dipmark_vllm.launch.device import CPU_ENVIRONMENT, CPU_SETTINGS
from dipmark_vllm.launch.local_server import free_port, running
from dipmark_vllm.launch.plan import plan_launch
from tests.server import on_the_cpu, serving
from tests.support import wait_for

pytestmark = pytest.mark.slow

# If the first is set at all, ranks may share a memory node. At 0 it asks for no core of their own.
SEVERAL_RANKS = {"VLLM_CPU_SIM_MULTI_NUMA": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def test_keys_rotate_under_load_with_data_and_tensor_parallelism(tiny):
    model, config = tiny
    sizes = ["--data-parallel-size", 2, "--tensor-parallel-size", 2, "--api-server-count", 2]
    replies, is_done = [], threading.Event()  # each reply's rank, the key in its receipt, and its text

    def complete(rank, **fields):
        answer = server.client.completions.with_raw_response.create(
            model=server.model,
            prompt="w5",
            max_tokens=44,  # unseeded replies must be long enough that none is missed by chance
            extra_headers={"X-data-parallel-rank": str(rank), "Connection": "close"},
            extra_body={"ignore_eos": True, **fields},
        )
        replies.append((rank, answer.headers["X-Dipmark-Key"], answer.parse().choices[0].text))

    def load(rank):
        while not is_done.is_set():
            complete(rank)

    def wait_until_both_replicas_use(key_id):
        wait_for(lambda: {rank for rank, used, _ in replies if used == key_id} == {0, 1}, 300)

    with serving(config("required"), model, *sizes, **SEVERAL_RANKS) as server:
        with ThreadPoolExecutor(4) as pool:
            loads = [pool.submit(load, rank) for rank in (0, 1, 0, 1)]
            try:
                key_ids = ["main"]
                wait_until_both_replicas_use("main")
                for _ in range(2):
                    key_ids += add_keys(server.config, str(model), activate=True)
                    wait_until_both_replicas_use(key_ids[-1])
                    retire_key(server.config, key_ids[-2])
            finally:
                is_done.set()
        assert [future.exception() for future in loads] == [None] * 4
        with pytest.raises(openai.BadRequestError, match="retired"):
            complete(0, vllm_xargs={"dipmark_key": "main"})
        assert all(server.metric("vllm:generation_tokens_total", engine=rank) for rank in "01")
        assert server.metric("dipmark_requests_total", outcome="marked") == len(replies)
        wait_for(lambda: len(server.audit_records()) > len(replies))

    _, receipts, texts = zip(*replies, strict=True)
    assert len(set(texts)) == len(texts)  # replicas must not share their unseeded noise
    results = Detector.from_config(server.config).detect_many(texts)
    assert [(each.verdict, each.key_id) for each in results] == [("watermarked", key) for key in receipts]
    logged = [record["key_id"] for record in server.audit_records() if record["detected"]]
    assert sorted(logged) == sorted(receipts)


def test_a_front_end_never_serves_through_a_node_that_lacks_the_keys(tiny, tmp_path):
    model, config = tiny[0], tiny[1]("required")
    shared = [str(model), "--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"]
    front_end = plan_launch(
        config, [*shared, "--data-parallel-size-local=0", f"--port={free_port()}"], environment=on_the_cpu()
    )
    node = plan_launch(config, [*shared, "--headless"], environment=on_the_cpu())
    del node.environment["DIPMARK_CONFIG"]
    with running(front_end, tmp_path / "front.log") as process, running(node, tmp_path / "node.log"):
        assert process.wait(600) != 0
    assert "An engine does not hold key main" in (tmp_path / "front.log").read_text()


def test_a_trusted_header_without_an_api_key_stops_the_server(tiny):
    model, config = tiny[0], tiny[1]()
    config.write_text(f'trusted_tenant_header = "X-Tenant"\n{config.read_text()}')
    with pytest.raises(DipmarkError, match="--api-key that only the gateway holds"), serving(config, model):
        pass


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
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in CPU_SETTINGS.items()]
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
