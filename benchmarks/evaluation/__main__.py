"""Generate what is missing, then write report.md and two plots. A stopped run resumes where it was."""

import hashlib
import json
from pathlib import Path
from typing import Annotated

import typer


def evaluate(
    prompts: Annotated[Path, typer.Argument(exists=True, help='JSON lines such as {"prompt": "..."}.')],
    human: Annotated[Path, typer.Argument(exists=True, help='Human prose, as JSON lines with "text".')],
    folder: Annotated[Path, typer.Option(help="Where generations and the report go.")] = Path(
        "results/evaluation"
    ),
    max_tokens: Annotated[int, typer.Option(min=8, help="The longest reply.")] = 260,
    task_examples: Annotated[int, typer.Option(min=1, help="For BLEU, and for ROUGE.")] = 200,
    essays: Annotated[int, typer.Option(min=1, help="Of each kind, at most.")] = 200,
) -> None:
    """Compare DiPmark with its peers on the SmolLM2 chat models."""
    from benchmarks.evaluation import plots, published
    from benchmarks.evaluation.capacity_check import capacity_check
    from benchmarks.evaluation.essay_tables import EssayResults
    from benchmarks.evaluation.model_tables import ModelResults
    from benchmarks.evaluation.rewrites import run_rewrites
    from benchmarks.evaluation.studies import STUDIES, run_study, stored
    from benchmarks.evaluation.tables import Results
    from benchmarks.evaluation.tasks import run_tasks
    from dipmark_vllm.measure.capacity.prompts import read_prompts

    texts = [prompt.text for prompt in read_prompts(prompts)]
    inputs = [hashlib.sha256(repr(texts).encode()).hexdigest(), max_tokens, task_examples]
    if stored(folder / "inputs.json", lambda: inputs) != inputs:
        raise typer.BadParameter(f"{folder} holds a run of other prompts or sizes. Name another --folder.")
    studies = {study.name: run_study(study, texts, folder, max_tokens) for study in STUDIES}
    results = Results(studies, run_rewrites(studies["usual"], folder))
    with_model = ModelResults(results, texts, folder)
    prose = [json.loads(line)["text"] for line in human.read_bytes().splitlines()]
    in_essays = EssayResults(studies.__getitem__, prose, folder)
    tables = {
        "Essays": in_essays.essays(essays),
        "Weights that need no model": in_essays.weights(),
        "vLLM's two Gumbel watermarks": in_essays.rivals(),
        "Tokens to detect with a model's help": with_model.tokens_to_detect(),
        "Whole replies that are found": with_model.whole_replies(),
        "Two further baselines": with_model.baselines(),
        "The sampling floor": with_model.floor(),
        "Ratios, by count": results.ratios(),
        "Median tokens to detect at 1e-4": results.tokens_to_detect(),
        "Detection by length": results.detection(),
        "Windows and layers": results.variants(),
        "Attacks": results.attacks(),
        "Margin": results.margins(),
        "Quality, as a difference from unmarked": results.quality(),
        "Samples under one key": results.samples_under_one_key(),
        "The paper's error rates": published.error_rates(studies["published"]),
        "The paper's false alarms": published.false_alarms(studies["published"]),
        "The paper's random edits": published.edits(studies["published"]),
        "The paper's top-five case study": published.top_five(studies["top-five"]),
        "The paper's task check": published.task_scores(run_tasks(folder, task_examples)),
        "Capacity on unseen prompts": capacity_check(results),
    }
    with (folder / "report.md").open("w", encoding="utf-8") as report:
        for title, (headings, *rows) in tables.items():
            lines = (f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])
            print(f"## {title}\n", *lines, "", sep="\n", file=report, flush=True)
    plots.plot_detection(results, folder / "evaluation-detection.png")
    plots.plot_windows(results, folder / "evaluation-windows.png")
    print(f"Wrote {folder / 'report.md'}, and its plots beside it.")


if __name__ == "__main__":
    typer.run(evaluate)
