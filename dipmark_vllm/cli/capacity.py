"""`dipmark capacity`: how much text a server's mark needs."""

from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.cli.listing import print_tables
from dipmark_vllm.cli.options import ConfigOption, NoModelOption, PlotOption, ServedModelOption, model_choice
from dipmark_vllm.cli.progress import progress_bar
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.outputs import check_output, save_plot, writing

TEMPERATURES = [0.4, 0.7, 1.0]


def capacity(
    url: Annotated[str, typer.Argument(metavar="URL", hidden=True)],
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            show_default="36 built in",
            help="One prompt to a line, as plain text (.txt) or as JSON prompts or chat requests.",
        ),
    ] = None,
    human: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Human prose to mix the replies into, as .txt or as .jsonl with the field `text`.",
        ),
    ] = None,
    config: ConfigOption = None,
    model: ServedModelOption = None,
    with_model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FOLDER|URL",
            show_default="the key's detector_model, or the server's",
            help="The language model for the figures that use one.",
        ),
    ] = None,
    no_model: NoModelOption = False,
    temperature: Annotated[
        list[float] | None,
        typer.Option(
            "--temperature",
            "-t",
            metavar="T",
            show_default="0.4, 0.7 and 1",
            help="A temperature to measure at. May be repeated.",
        ),
    ] = None,
    top_p: Annotated[float, typer.Option(metavar="P", help="The top_p that your clients send.")] = 1.0,
    top_k: Annotated[
        int, typer.Option(metavar="N", min=0, help="The top_k that your clients send, or 0 for none.")
    ] = 0,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The longest reply in tokens, reasoning included.")
    ] = 512,
    samples: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="How many replies to ask for, for each prompt.")
    ] = 1,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="How many requests to send at a time.")
    ] = 16,
    compare: Annotated[Path | None, typer.Option(metavar="FILE", help="A saved run to compare with.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the run as JSON.")] = None,
    plot: PlotOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
) -> None:
    """Measure how much text detection needs, before and after edits.

    URL is a server that marks, or a saved run (.json).
    """
    from dipmark_vllm.keys.config import KeyConfig
    from dipmark_vllm.measure.capacity.alterations import read_human
    from dipmark_vllm.measure.capacity.collect import Plan, measure
    from dipmark_vllm.measure.capacity.prompts import BUILT_IN, read_prompts
    from dipmark_vllm.measure.capacity.run import Run
    from dipmark_vllm.measure.capacity.table import render
    from dipmark_vllm.measure.client import Client

    temperatures = temperature or TEMPERATURES
    if not all(0 < each < float("inf") for each in temperatures):
        raise DipmarkError("--temperature must be above 0: greedy text carries no mark.")
    if not 0 < top_p <= 1:
        raise DipmarkError("--top-p must be above 0, and at most 1.")
    check_output(output, "capacity run")
    check_output(plot, "plot")
    if output and output.resolve() in {
        path.resolve() for path in (compare, Path(url), prompts, human) if path
    }:
        raise DipmarkError(f"Writing {output} would overwrite one of this run's inputs.")
    before = Run.load(compare) if compare else None
    if url.lower().endswith(".json"):
        if human:
            raise DipmarkError("A saved run holds no text, so --human needs a server's URL.")
        run = Run.load(Path(url))
    else:
        plan = Plan(
            read_prompts(prompts or BUILT_IN),
            temperatures,
            top_p,
            top_k,
            max_tokens,
            samples,
            concurrency,
            read_human(human) if human else (),
        )
        progress = progress_bar()
        with Client(url, model, timeout=3600) as client, progress:
            task = progress.add_task(f"{len(plan.requests)} replies", total=len(plan.requests))
            helper = model_choice(with_model, no_model)
            run = measure(client, KeyConfig.load(config), plan, helper, lambda: progress.advance(task))
    run.compare_with(before)
    try:
        if output:
            with writing(output, "capacity run") as file:
                file.write(run.model_dump_json().encode())
    finally:  # neither a full disk nor a closed pipe may lose the run
        if as_json:
            print(run.model_dump_json())
        else:
            print_tables(*render(run, before))
    if plot:
        from dipmark_vllm.measure.capacity.plot import plot as draw

        save_plot(draw(run, before), plot)


def register(app: typer.Typer) -> None:
    app.command()(capacity)
