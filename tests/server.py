"""The real vLLM server, on the CPU in float32."""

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

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(config, *arguments, **environment):
    log = config.with_name("server.log")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    with local_server(config, log, [*map(str, arguments)], environment) as (launch, process):
        client = openai.OpenAI(base_url=f"{launch.url}/v1", api_key="unused", max_retries=0)
        yield Server(launch.url, config, launch.model, client, log, process)
