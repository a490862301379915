"""The real vLLM server, on the CPU in float32."""

import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from dipmark_vllm.launch.local_server import local_server

STORY = "Write a short story about a lighthouse keeper who finds something strange."


@dataclass
class Server:
    url: str
    config: Path
    model: str
    client: openai.OpenAI
    log: Path
    process: subprocess.Popen

    def audit_records(self):
        return [json.loads(line) for line in audit_log_of(self.config).read_text().splitlines()]

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def audit_log_of(config):
    return config.with_name("audit.jsonl")


def on_the_cpu(**environment):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}


@contextmanager
def serving(config, *arguments, **environment):
    log = config.with_name("server.log")
    environment = on_the_cpu(DIPMARK_AUDIT_LOG=str(audit_log_of(config)), **environment)
    with local_server(config, log, [*map(str, arguments)], environment) as (url, process):
        api_key = environment.get("VLLM_API_KEY", "unused")
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0)
        yield Server(url, config, client.models.list().data[0].id, client, log, process)
