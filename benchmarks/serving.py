"""`dipmark bench` against `dipmark serve` on an 8B model's shape: python -m benchmarks.serving STREAMS

It needs a GPU. The weights are random, so the text is noise, and it still carries the mark.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import typer

from benchmarks.dummy_model import write_8b
from benchmarks.timing import DIPMARK, mean_ratio
from dipmark_vllm import DipmarkError
from dipmark_vllm.launch.local_server import local_server

SAMPLING = ("--temperature=0.7", "--top-k=20", "--top-p=0.8")
# vLLM would spend much of its start on capturing dozens of graphs, and on measuring the free memory.
GRAPH_SIZES = [2**power for power in range(9)]
SERVER = (
    "--load-format=dummy",
    "--max-model-len=2048",
    "--max-num-seqs=256",
    "--kv-cache-memory-bytes=16000000000",
)


def bench(url: str, config: Path, streams: int, rounds: int) -> list[dict[str, Any]]:
    output = config.with_name("bench.json")
    size = [f"--concurrency={streams}", f"--rounds={rounds}", "--waves=1", "--time-limit=400"]
    command = [*DIPMARK, "bench", url, f"--config={config}", f"--output={output}", *size, *SAMPLING]
    finished = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    sys.stderr.write(re.sub(r"(?m)^\[\d+/\d+\] .*\n", "", finished.stderr))  # without its progress
    if finished.returncode:
        raise DipmarkError("The load test failed.")
    return json.loads(output.read_text())["rows"]


def main(streams: int, rounds: int = 30, compilation_config: str = "{}") -> None:
    compilation = json.dumps({"cudagraph_capture_sizes": GRAPH_SIZES, **json.loads(compilation_config)})
    with TemporaryDirectory() as scratch:
        config, log = write_8b(Path(scratch)), Path(scratch, "server.log")
        try:
            with local_server(config, log, [scratch, *SERVER, f"--compilation-config={compilation}"]) as (
                url,
                _,
            ):
                rows = bench(url, config, streams, rounds)
        except DipmarkError as error:
            raise SystemExit(f"{error}\n{log.read_text()[-6000:] if log.exists() else ''}") from None
    speeds = {row["arm"]: row["tokens_per_second"]["rounds"] for row in rows}
    print(f"Marked over unmarked: {mean_ratio(speeds['on'], speeds['off'])}")


if __name__ == "__main__":
    typer.run(main)
