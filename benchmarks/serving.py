"""`dipmark serve` over plain vLLM, with an 8B model's shape: python -m benchmarks.serving

Both servers share one GPU of 80 GB and take turns, as the arms `on` and `baseline` of `dipmark bench`.
The weights are random, so the text is noise, and it still carries the mark.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.dummy_model import SHAPE_8B, SHAPE_FOR_A_CPU, write_model
from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.cli.listing import print_tables
from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.launch.local_server import free_port, running, wait_until_healthy
from dipmark_vllm.launch.plan import plan_launch
from dipmark_vllm.measure.bench.process import load_generator
from dipmark_vllm.measure.bench.results import Report
from dipmark_vllm.measure.bench.sweep import Plan, run_sweep
from dipmark_vllm.measure.bench.table import tables
from dipmark_vllm.measure.client import Client

SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
# vLLM would spend much of its start on capturing dozens of graphs, and on measuring the free memory.
GRAPH_SIZES = [2**power for power in range(9)]
SERVER = ("--load-format=dummy", "--max-model-len=2048")
# The second server must find its share free while the first holds 16 GB of weights and its cache.
ON_A_GPU = ("--max-num-seqs=256", "--kv-cache-memory-bytes=10000000000", "--gpu-memory-utilization=0.35")
_LEAST_SECONDS = 20  # for each number of streams, however long the start took
_HUNG_SECONDS = 1200


@contextmanager
def side_by_side(config: Path, arguments: list[str]) -> Iterator[list[Client]]:
    """Ours and the plain one, which start at the same time."""
    with ExitStack() as stack:
        starting = []
        for name in ("dipmark", "plain"):
            port, log = free_port(), config.with_name(f"{name}.log")
            environment = os.environ | {"VLLM_HOST_IP": "127.0.0.1"}
            launch = plan_launch(config, [*arguments, f"--port={port}"], environment=environment)
            if name == "plain":
                launch.command[2] = "benchmarks.plain_vllm"
                del launch.environment[CONFIG_VARIABLE], launch.environment["VLLM_PLUGINS"]
            starting.append((f"http://127.0.0.1:{port}", stack.enter_context(running(launch, log)), log))
        for server in starting:
            wait_until_healthy(*server)
        yield [stack.enter_context(Client(url, timeout=60)) for url, _, _ in starting]


def show(report: Report) -> None:
    print_tables(*tables(report))
    for row in report.rows:
        print(f"{row.arm}, tokens/s by round:", *(f"{speed:.1f}" for speed in row.tokens_per_second.rounds))
    print(*report.failures, sep="\n", flush=True)


def main(
    streams: Annotated[list[int], typer.Option(help="Give it once for each number.")] = [256, 32, 1],  # noqa: B006
    rounds: Annotated[int, typer.Option(help="At most, for each number of streams.")] = 30,
    seconds: Annotated[float, typer.Option(help="In all. What the start leaves is shared out.")] = 200,
    compilation_config: Annotated[str, typer.Option(help="vLLM's, as JSON.")] = "{}",
    on_cpu: Annotated[bool, typer.Option(help="Try the script out, with a tiny model.")] = False,
) -> None:
    started = time.monotonic()
    compilation = json.dumps({"cudagraph_capture_sizes": GRAPH_SIZES, **json.loads(compilation_config)})
    settings = [] if on_cpu else [*ON_A_GPU, f"--compilation-config={compilation}"]
    api_key = os.environ.get("VLLM_API_KEY", "")
    with TemporaryDirectory() as scratch, load_generator(api_key, seconds + _HUNG_SECONDS) as send:
        path = write_model(Path(scratch), SHAPE_FOR_A_CPU if on_cpu else SHAPE_8B) / "dipmark.toml"
        config = create_config(path, scratch)
        detector = Detector.from_config(config, passage_search=False, model=False)
        failures = []
        try:
            with side_by_side(path, [scratch, *SERVER, *settings]) as (ours, plain):
                print(f"Both servers were up after {time.monotonic() - started:.0f} s.", flush=True)
                for done, count in enumerate(streams):
                    share = (started + seconds - time.monotonic()) / (len(streams) - done)
                    limit, tokens = max(share, _LEAST_SECONDS), 24 if on_cpu else 128
                    plan = Plan([count], tokens, rounds, 1, limit, SAMPLING, arms=("baseline", "on"))
                    report = run_sweep(send, ours, plain, config, detector, plan, lambda *_: None)
                    show(report)
                    failures += report.failures
        except DipmarkError as error:
            failures.append(str(error))
        if failures:
            logs = [f"{log.name}:\n{log.read_text()[-4000:]}" for log in Path(scratch).glob("*.log")]
            raise SystemExit("\n".join([*logs, *failures]))


if __name__ == "__main__":
    typer.run(main)
