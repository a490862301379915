"""`dipmark bench`: the load test."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.cli.listing import print_tables
from dipmark_vllm.cli.options import ConfigOption, PlotOption, ServedModelOption, UrlArgument
from dipmark_vllm.cli.progress import progress_bar
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.outputs import check_output, save_plot, writing

MAX_CONCURRENCY = 4096


def bench(
    url: UrlArgument,
    config: ConfigOption = None,
    model: ServedModelOption = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Also compare with this server, which runs vLLM without DiPmark."),
    ] = None,
    concurrency: Annotated[
        str, typer.Option(metavar="N,N,...", help="The numbers of simultaneous streams to test.")
    ] = "1,8,64,256",
    output_tokens: Annotated[
        int, typer.Option(metavar="N", min=8, max=32768, help="The length of every reply, in tokens.")
    ] = 128,
    rounds: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="How many times each arm runs.")
    ] = 4,
    waves: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="How many requests each stream sends in a run.")
    ] = 2,
    temperature: Annotated[float, typer.Option(metavar="T", help="The sampling temperature, above 0.")] = 1.0,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", show_default="the server's", help="The top_p to send, or 1 for none."),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, show_default="the server's", help="The top_k to send, or 0 for none."
        ),
    ] = None,
    time_limit: Annotated[
        int,
        typer.Option(
            metavar="SECONDS",
            min=1,
            max=86400,
            help="Stop after this long, and report the runs that finished.",
        ),
    ] = 900,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the results as JSON.")] = None,
    plot: PlotOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Compare a server's speed with the mark off, on and mixed.

    These three are the test's arms. Exits 1 if a request failed, or an arm was not marked as it should be.

    URL is the server. Its API key goes in VLLM_API_KEY.
    """
    from dipmark_vllm.detect import Detector
    from dipmark_vllm.keys.config import KeyConfig
    from dipmark_vllm.measure.bench.process import load_generator
    from dipmark_vllm.measure.bench.results import ARMS
    from dipmark_vllm.measure.bench.sweep import Plan, Step, run_sweep
    from dipmark_vllm.measure.bench.table import tables
    from dipmark_vllm.measure.client import Client

    if not 0 < temperature < float("inf") or top_k == 1:
        raise DipmarkError("--temperature must be above 0, and --top-k not 1: greedy text carries no mark.")
    if top_p is not None and not 0 < top_p <= 1:
        raise DipmarkError("--top-p must be above 0, and at most 1.")
    given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    sampling = {name: value for name, value in given.items() if value is not None}
    arms = tuple(arm for arm in ARMS if arm != "baseline" or baseline is not None)
    plan = Plan(_levels(concurrency), output_tokens, rounds, waves, time_limit, sampling, arms)
    check_output(output, "load test")
    check_output(plot, "plot")
    keys = KeyConfig.load(config)
    detector = Detector.from_config(keys, passage_search=False, model=False)

    progress = progress_bar()
    task = progress.add_task("Starting", total=None)

    def show(step: Step, done: int, total: int) -> None:
        stage = step.round if step.round == "warm-up" else f"round {step.round}"
        doing = f"Concurrency {step.concurrency}, {stage}, {step.arm}"
        progress.update(task, description=doing, completed=done, total=total)
        if progress.disable:
            print(f"[{done + 1}/{total}] {doing}", file=sys.stderr)

    timeout = min(time_limit, 60)
    with ExitStack() as stack, progress:
        client = stack.enter_context(Client(url, model, timeout))
        other = None if baseline is None else stack.enter_context(Client(baseline, client.model, timeout))
        send = stack.enter_context(load_generator(client.api_key, time_limit))
        report = run_sweep(send, client, other, keys, detector, plan, show)

    results = json.dumps(asdict(report), indent=1)
    if as_json:
        print(results)
    elif report.rows:
        print_tables(*tables(report))
    for line in [*report.notes, *(f"FAILED  {failure}" for failure in report.failures)]:
        print(printable(line), file=sys.stderr)
    if output and report.rows:
        with writing(output, "load test") as file:
            file.write(results.encode())
    if plot and report.rows:
        from dipmark_vllm.measure.bench.plot import plot as draw

        save_plot(draw(report), plot)
    raise typer.Exit(1 if report.failures else 0)


def _levels(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 1 <= float(word) <= MAX_CONCURRENCY for word in words):
        raise DipmarkError(f"--concurrency takes numbers from 1 to {MAX_CONCURRENCY}, such as 1,8,64.")
    return sorted(set(map(int, words)))


def register(app: typer.Typer) -> None:
    app.command()(bench)
