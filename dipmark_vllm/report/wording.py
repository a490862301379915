"""A result in plain words, for the terminal and the page alike."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dipmark_vllm.detect.readings import DISGUISE_WARNING
from dipmark_vllm.detect.result import Detection
from dipmark_vllm.display import counted
from dipmark_vllm.reading.record import Part, PartKind
from dipmark_vllm.report.choices import is_about_a_choice

MARK_MEANS = (
    "A mark shows that some of the wording came from a model that used this key. It is grounds for a "
    "conversation, not proof of misconduct, and it does not make the text false."
)
NO_MARK_MEANS = (
    "No mark does not show that a person wrote the text: it may be short, edited, predictable, or from "
    "another model."
)
NOT_THE_AUTHORS = "This is about one part of the file. It is no verdict on the author's own text."
REPAIRED = "Layout, typography or lost formatting was undone first. The p-value allows for that."
MODEL_HINT = (
    "These verdicts are by count. A language model finds the mark in less than half as much text: "
    "see --with-model."
)

WHOLE_TEXT = 0.85  # the share of a text from which its passages count as all of it
_BORDERLINE = 30  # times the threshold, up to which an undetected text is called borderline
_RAREST_LOG10 = -12
_LARGE_NUMBERS = ((10**9, "billion"), (10**6, "million"))
_COUNTABLE: set[PartKind] = {"comment", "quotation", "prompt", "tool call"}
_TERMINAL_REMEDY = " (in a terminal: "


def marked_share(result: Detection, length: int) -> float:
    return sum(passage.end - passage.start for passage in result.passages) / max(length, 1)


def is_partly_marked(result: Detection, length: int) -> bool:
    return result.verdict == "watermarked" and marked_share(result, length) < WHOLE_TEXT


def is_partly_unread(warnings: list[str]) -> bool:
    return any(warning != DISGUISE_WARNING and not is_about_a_choice(warning) for warning in warnings)


def is_borderline(result: Detection) -> bool:
    return result.verdict == "not_detected" and result.p_value <= _BORDERLINE * result.threshold


def headline(result: Detection, length: int, part: Part | None = None) -> str:
    where = f" in {_noun(part)}" if part else ""
    if result.verdict == "error":
        return "Could not be checked"
    if result.verdict == "watermarked":
        if not part and is_partly_marked(result, length):
            where = " in part of this text"
        return f"Watermark found{where}"
    if is_partly_unread(result.warnings):
        return f"No watermark found{where}, but not all was read"
    if any(map(is_about_a_choice, result.warnings)):
        return f"No watermark found{where}, but the search was narrowed"
    return "Too short to tell" if result.verdict == "too_short" else f"No watermark found{where}"


def _noun(part: Part) -> str:
    named = str(part._replace(place=None))
    return f"a {named}" if part.kind in _COUNTABLE else named


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:].removesuffix('.')}."


def marked_elsewhere(parts: Sequence[str]) -> str:
    return f"A watermark was found outside the author's own text, in: {'; '.join(parts)}."


def also_checked(parts: Sequence[str]) -> str:
    return f"Also checked, with no watermark found: {'; '.join(parts)}."


def without_terminal_remedy(problem: str) -> str:
    """For someone who has only the page. Such a remedy always comes last."""
    before, remedy, after = problem.partition(_TERMINAL_REMEDY)
    return f"{before}." if remedy and after.endswith(".") else before


def findings(result: Detection, length: int) -> Iterator[str]:
    """How sure the verdict is, and what it is about."""
    if result.error is not None:
        yield sentence(result.error)
    elif result.verdict == "watermarked":
        yield f"Among texts written without the key, {_how_few(result.log10_p)} would score this high."
        if is_partly_marked(result, length):
            share = marked_share(result, length)
            passages = counted(len(result.passages), "passage")
            yield f"The mark is in {passages}, about {max(share, 0.01):.0%} of the text. The rest shows none."
        if result.key_retired:
            yield retired_key(result.key_id)
        else:
            yield f"The mark is that of key {result.key_id}."
    elif result.verdict == "too_short":
        words = 100 if result.model else 200
        yield f"There is too little text to judge. A mark usually takes about {words} words to show, or more."
    elif is_borderline(result):
        yield (
            f"The result is borderline, and chance cannot be ruled out: {_how_few(result.log10_p)} unmarked "
            "texts would score this high, which is not rare enough for a verdict. More text may settle it."
        )
    else:
        yield "The text scores as ordinary unmarked writing can."


def retired_key(key_id: str) -> str:
    return f"The mark is that of key {key_id}, which is retired. If its secret leaked, it may be forged."


def figures(result: Detection, length: int) -> Iterator[str]:
    """The numbers behind the verdict."""
    side = "at or below" if result.verdict == "watermarked" else "above"
    yield (
        f"p = {_probability(result.log10_p, result.threshold)}, which is {side} the threshold of "
        f"{result.threshold:g}."
    )
    if result.method == "model":
        yield f"The model {result.model} weighed {counted(result.scored_tokens, 'token')}."
    elif result.trials:
        outcomes = f"{result.green:,} of {result.trials:,} outcomes"
        yield f"Over all {counted(result.scored_tokens, 'scored token')}, {outcomes} are green."
        if is_partly_marked(result, length):
            yield "That share is diluted by the unmarked parts. The verdict rests on the marked passages."
    if result.count_only_keys:
        yield (
            "The model does not fit these keys, which were tried by count: "
            f"{', '.join(result.count_only_keys)}."
        )
    if result.certified_edits:
        yield f"The verdict provably survives any {counted(result.certified_edits, 'token edit')}."
    if result.repaired:
        yield REPAIRED
    if paper := result.paper:
        yield (
            f"The paper's score Φ is {paper.phi:.3f}, with a KL bound of "
            f"{_probability(paper.log10_kl_bound)}."
        )
        corrected = _probability(paper.best_gamma_log10_p)
        yield f"Its best separator is γ = {paper.best_gamma}, with a corrected p = {corrected}."


def caveat(result: Detection) -> str:
    return MARK_MEANS if result.verdict == "watermarked" else NO_MARK_MEANS


def tally(verdicts: Counter[str], with_warnings: int) -> str:
    checked = verdicts.total() - verdicts["error"]
    return (
        f"{checked:,} checked: {verdicts['watermarked']:,} watermarked, {verdicts['not_detected']:,} not "
        f"detected, {verdicts['too_short']:,} too short. Errors: {verdicts['error']:,}. With warnings: "
        f"{with_warnings:,}."
    )


def tally_of_parts(verdicts: Counter[str], only_in_a_part: int) -> str:
    checked = verdicts.total() - verdicts["error"]
    return (
        f"Other parts, such as comments and quotations: {checked:,} checked, {verdicts['watermarked']:,} "
        f"watermarked. Marked only in a part: {counted(only_in_a_part, 'file')}."
    )


def chance_alarms(checked: int, threshold: float) -> str:
    expected = checked * threshold
    said = f"Chance alone would give up to {expected:,.3g} alarms, on average, in this many texts."
    if 0 < expected < 0.5:
        said += f" That is one false alarm in {_rounded_down(1 / expected)} such batches."
    return said


def _how_few(log10_p: float) -> str:
    if log10_p < _RAREST_LOG10:
        return "fewer than 1 in a trillion"
    return f"about 1 in {_rounded_down(10**-log10_p)}"


def _rounded_down(number: float) -> str:
    """To two digits, so that a result just short of the threshold never reads as reaching it."""
    unit = 10 ** max(math.floor(math.log10(number)) - 1, 0)
    rounded = int(number * (1 + 1e-12) // unit) * unit
    for size, name in _LARGE_NUMBERS:
        if rounded >= size:
            return f"{rounded / size:g} {name}"
    return f"{rounded:,}"


def _probability(log10_p: float, unlike: float | None = None) -> str:
    """Two digits, or as many as tell it from `unlike`. It works where a float would underflow."""
    if log10_p <= -300:
        return f"{10 ** (log10_p % 1):.2g}e{math.floor(log10_p)}"
    forms = [f"{10**log10_p:.{digits}g}" for digits in range(2, 8)]
    return next((form for form in forms if float(form) != unlike), forms[0])
