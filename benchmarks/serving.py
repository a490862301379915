"""`dipmark bench` against `dipmark serve` on an 8B model's shape: python -m benchmarks.serving STREAMS

It needs a GPU. The weights are random, so the text is noise, and it still carries the mark.
"""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from benchmarks.dummy_model import write_8b
from benchmarks.timing import DIPMARK, mean_ratio
from dipmark_vllm.launch.local_server import local_server

SAMPLING = ("--temperature=0.7", "--top-k=20", "--top-p=0.8")


def main(streams: int, rounds: int = 30, compilation_config: str = "{}") -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = write_8b(folder)
        settings = ["--load-format=dummy", "--max-model-len=2048", "--max-num-seqs=256"]
        arguments = [scratch, *settings, f"--compilation-config={compilation_config}"]
        with local_server(config, folder / "server.log", arguments) as (url, _):
            size = [f"--concurrency={streams}", f"--rounds={rounds}", "--waves=1", "--time-limit=400"]
            files = ["--config", config, "--output", folder / "bench.json"]
            subprocess.run([*DIPMARK, "bench", url, *files, *size, *SAMPLING], check=True)
        rows = json.loads((folder / "bench.json").read_text())["rows"]
    speeds = {row["arm"]: row["tokens_per_second"]["rounds"] for row in rows}
    print(f"Marked over unmarked: {mean_ratio(speeds['on'], speeds['off'])}")


if __name__ == "__main__":
    typer.run(main)
