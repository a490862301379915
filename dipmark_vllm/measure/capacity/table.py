"""A run as tables for a terminal, one a cell."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from dipmark_vllm.display import counted, printable
from dipmark_vllm.measure.capacity.alterations import ALTERATIONS
from dipmark_vllm.measure.capacity.conditions import Conditions
from dipmark_vllm.measure.capacity.estimates import AFTER, LEVELS, UNITS, Estimate, Rate
from dipmark_vllm.measure.capacity.run import WITH_MODEL, Cell, Run

_ROWS = {
    "entropy_per_token": ("Entropy, nats a token", ".2f"),
    "entropy_per_word": ("Entropy, nats a word", ".2f"),
    "repeated_texture_keys": ("Repeated texture keys", ".1%"),
    "retokenising_loss": ("Lost to re-tokenising", ".1%"),
    "tokens_per_reply": ("Tokens a reply", ".0f"),
    "words_per_reply": ("Words a reply", ".0f"),
}
_DETECTION_ROWS = {
    "replies_detected": ("Whole replies detected", ".0%"),
    **{AFTER + name: (label, ".0%") for name, label in ALTERATIONS.items()},
    **{f"{u}_for_{level}": (f"{u.title()} to detect {level}%", ".0f") for u in UNITS for level in LEVELS},
}
for _name, (_label, _style) in _DETECTION_ROWS.items():
    _ROWS[_name] = _label, _style
    _ROWS[_name + WITH_MODEL] = "  with the model", _style
_SHOWN_CAUSES = 5
_DIGEST_SHOWN = 16  # digits


def describe(run: Run) -> str:
    top_k = f", top-k {run.top_k}" if run.top_k else ""
    return printable(f"{run.model}, {run.scheme}, top-p {run.top_p:g}{top_k}, threshold {run.threshold:g}")


def _heading(title: str, run: Run) -> Iterator[Text]:
    yield Text(title + describe(run))
    if run.conditions:
        for line in _conditions(run.conditions, run.max_tokens):
            yield Text(" " * len(title) + printable(line))


def _conditions(made: Conditions, max_tokens: int) -> Iterator[str]:
    yield f"Measured on {made.started_at:%Y-%m-%d at %H:%M %Z}, with dipmark-vllm {made.version}."
    if made.weights:
        yield f"The server loaded the model from {made.weights}."
    for key in made.keys:
        tenant = f" of tenant {key.tenant}" if key.tenant else ""
        settings = ", ".join(f"{name} {value:g}" for name, value in key.settings.items())
        yield f"Key {key.key_id}{tenant}: fingerprint {key.key_fingerprint}, {settings}."
    yield f"The detector tried {counted(made.keys_tried, 'key')}."
    yield (
        f"Prompts: {made.prompts:,}, with the digest {made.prompts_sha256[:_DIGEST_SHOWN]}. Replies to each: "
        f"{made.samples:,} at each temperature, of up to {counted(max_tokens, 'token')}."
    )
    if made.unsent_fields:
        yield f"These fields of the requests were not sent as given: {', '.join(made.unsent_fields)}."
    if made.human_sha256:
        yield f"The human text has the digest {made.human_sha256[:_DIGEST_SHOWN]}."


def render(run: Run, before: Run | None = None) -> Iterator[RenderableType]:
    if before:
        yield from _heading("Before: ", before)
    yield from _heading("Now:    " if before else "", run)
    if run.detector_model:
        yield Text(printable(f"Only the rows that say so use the model, which is {run.detector_model}."))
    for cell in run.cells:
        earlier = before.cell(cell.group, cell.temperature) if before else None
        counts = f"{len(cell.replies)} replies" + (f", {len(earlier.replies)} before" if earlier else "")
        counts += ", none before" if before and not earlier else ""
        yield Text(f"\n{printable(cell.group)} at temperature {cell.temperature:g} ({counts})", "bold")
        yield _table(cell, earlier)
    yield Text(
        "\nIn brackets: where another run of as many prompts should fall, 95 times in 100."
        + ("\nThe ratio has a 95% confidence interval." if before else "")
        + "\n'>' is beyond the replies' lengths: add prompts, or raise --max-tokens."
    )
    for cause, count in sorted(run.left_out.items(), key=lambda item: -item[1])[:_SHOWN_CAUSES]:
        yield Text(f"Left out {count} of the replies: {printable(cause)}", "yellow")


def _table(cell: Cell, earlier: Cell | None) -> Table:
    cells = [earlier, cell] if earlier else [cell]
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(earlier), show_edge=False, padding=(0, 1, 0, 0))
    for heading in ("", "Before", "Now", "Now / before") if earlier else ("", ""):
        table.add_column(heading, overflow="fold")
    for name, (label, style) in _ROWS.items():
        if name not in cell.figures:
            continue
        row = [_figure(each.figures.get(name), style, _beyond(each, name)) for each in cells]
        if cell.ratio_to_before:
            row.append(_figure(cell.ratio_to_before.get(name), ".2f"))
        table.add_row(label, *row)
    for unit in UNITS:
        for index, rate in enumerate(cell.detection[unit]):
            is_round_length = rate.length >= 32 and rate.length.bit_count() == 1
            if is_round_length:
                rates = (next(iter(each.detection[unit][index:]), None) for each in cells)
                table.add_row(f"Detected at {rate.length} {unit}", *(_figure(each, ".0%") for each in rates))
    return table


def _beyond(cell: Cell, name: str) -> str | None:
    curve = next((cell.detection[unit] for unit in UNITS if name.startswith(f"{unit}_for_")), None)
    return f">{curve[-1].length}" if curve else None


def _figure(figure: Estimate | Rate | None, style: str, beyond: str | None = None) -> str:
    if figure is None:
        return ""

    def shown(number: float | None) -> str:
        return (beyond or "n/a") if number is None else format(number, style)

    if figure.low is None:
        return shown(figure.value)
    return f"{shown(figure.value)} ({shown(figure.low).rstrip('%')}–{shown(figure.high).rstrip('%')})"
