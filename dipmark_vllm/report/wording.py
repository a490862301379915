"""A result in plain words, for the terminal and the page alike."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from dipmark_vllm.detect.exclusion import merged
from dipmark_vllm.detect.readings import DISGUISE_WARNING
from dipmark_vllm.detect.result import Detection, Excluded, OtherKey, Range
from dipmark_vllm.detect.texts import Pool
from dipmark_vllm.display import counted
from dipmark_vllm.reading.record import Part, PartKind, Record
from dipmark_vllm.report.choices import is_about_a_choice

MARK_MEANS = (
    "A mark shows that some of the wording came from a model that used this key, if only as a quotation. "
    "It is grounds for a conversation, not proof of misconduct, and it does not make the text false."
)
NO_MARK_MEANS = (
    "Finding no mark does not show that a person wrote the text: it may be short, edited, predictable, or "
    "from another model."
)
NOT_THE_AUTHORS = "This is about one part of the file. It is not a verdict on the author's own text."
REPAIRED = "Layout, typography or lost formatting was undone first. The p-value allows for that."
MODEL_HINT = (
    "No language model helped with these verdicts. One finds the mark in about half as much text: "
    "see --with-model."
)
REST_NOT_CLEARED = "That does not clear the rest, where a mark may be too faint to locate."
EXCLUSION_HIDES = "A mark in the excluded wording would be missed."

WHOLE_TEXT = 0.85  # the share of a text from which its passages count as all of it
_BORDERLINE = 30  # times the threshold, up to which an undetected text is called borderline
_WORDS_A_TOKEN = 0.75
_WORDS_FOR_HALF = 90  # at which half of marked replies are found; docs/results.md has the measurements
_WORDS_FOR_HALF_WITH_MODEL = 45
_LONG_WORDS = 400  # from which a paragraph is a small part of a text
_MEMBERS_NAMED = 10
_MOST_PERCENT = 95  # passages are estimates, so no share is claimed above this
_RAREST_LOG10 = -12
_LARGE_NUMBERS = ((10**9, "billion"), (10**6, "million"))
_COUNTABLE: set[PartKind] = {"comment", "quotation", "prompt", "tool call"}
_RETIRED = {
    None: "is retired. If its secret leaked, it may be forged.",
    "routine": "was retired in a routine rotation.",
    "leaked": "was retired because its secret leaked. The mark may be forged.",
}
_TERMINAL_REMEDY = " (in a terminal: "


def marked_share(spans: Iterable[Range], length: int) -> float:
    """The passages of two keys can overlap."""
    return sum(end - start for start, end in merged(sorted(spans))) / max(length, 1)


def _spans(result: Detection) -> list[Range]:
    return [(passage.start, passage.end) for passage in result.passages]


def _words_for_half(result: Detection) -> int:
    return _WORDS_FOR_HALF_WITH_MODEL if result.model else _WORDS_FOR_HALF


def _is_short(result: Detection) -> bool:
    return result.scored_tokens * _WORDS_A_TOKEN < 3 * _words_for_half(result)


def _whole(record: Record) -> str:
    return "group" if isinstance(record.text, Pool) else "text"


def is_partly_unread(warnings: list[str]) -> bool:
    return any(warning != DISGUISE_WARNING and not is_about_a_choice(warning) for warning in warnings)


def is_borderline(result: Detection) -> bool:
    return result.verdict == "not_detected" and result.p_value <= _BORDERLINE * result.threshold


def headline(record: Record, result: Detection, length: int) -> str:
    where = f" in {_noun(record.part)}" if record.part else ""
    if result.verdict == "error":
        return "Could not be checked"
    if result.verdict == "watermarked":
        return f"Watermark found{where or _extent(result, length, _whole(record))}"
    if result.excluded and result.excluded.spans:
        where += " outside the excluded text"
    if is_partly_unread(result.warnings):
        return f"No watermark found{where}, but not all was read"
    if any(map(is_about_a_choice, result.warnings)):
        return f"No watermark found{where}, but the search was narrowed"
    if result.verdict == "too_short":
        return "Too short to tell"
    return f"No watermark found{where}" + (", but there is little to go on" if _is_short(result) else "")


def _extent(result: Detection, length: int, whole: str) -> str:
    if not result.passages:
        return f" somewhere in this {whole}"
    is_throughout = marked_share(_spans(result), length) >= WHOLE_TEXT
    return "" if is_throughout else f" in at least part of this {whole}"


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


def findings(record: Record, result: Detection, length: int) -> Iterator[str]:
    """How sure the verdict is, and what it is about."""
    if result.error is not None:
        yield sentence(result.error)
    elif result.verdict == "watermarked":
        yield f"Among texts written without the key, {_how_few(result.log10_p)} would score this high."
        yield location(_spans(result), length, _whole(record))
        if record.members:
            yield _members([str(member) for member in marked_members(record, result).values()])
        yield from _keys(result)
    else:
        yield from _miss(result)
    if result.excluded:
        yield exclusion(result.excluded)
        if result.excluded.spans and result.verdict != "watermarked":
            yield EXCLUSION_HIDES


def location(spans: Sequence[Range], length: int, whole: str = "text") -> str:
    if not spans:
        return f"The mark is somewhere in the {whole}, but it could not be located."
    share = marked_share(spans, length)
    percent = min(math.floor(100 * share), _MOST_PERCENT)
    amount = f", so at least {percent}% of the {whole} appears to carry it" if percent else ""
    rest = "" if share >= 0.99 else f" {REST_NOT_CLEARED}"
    return f"The mark was located in {counted(len(spans), 'passage')}{amount}.{rest}"


def marked_members(record: Record, result: Detection) -> dict[int, Record]:
    """The members of a group that hold a passage, by their place in it."""
    places = {passage.member for passage in result.passages}
    return {place: member for place, member in enumerate(record.members) if place in places}


def _members(names: Sequence[str]) -> str:
    if not names:
        return "It cannot be told which members carry it."
    more = f"; and {len(names) - _MEMBERS_NAMED:,} more" if len(names) > _MEMBERS_NAMED else ""
    return f"At least these members carry it: {'; '.join(names[:_MEMBERS_NAMED])}{more}."


def _keys(result: Detection) -> Iterator[str]:
    yield best_key(result)
    yield from map(other_key, result.other_keys or ())


def best_key(key: Detection | OtherKey) -> str:
    return f"The mark is that of {_key_name(key)}" + (f", which {_retired(key)}" if key.key_retired else ".")


def other_key(key: OtherKey) -> str:
    ending = f", and that key {_retired(key)}" if key.key_retired else "."
    return f"The mark of {_key_name(key)} was found too{ending}"


def _key_name(key: Detection | OtherKey) -> str:
    return f"tenant {key.key_tenant}'s key {key.key_id}" if key.key_tenant else f"key {key.key_id}"


def _retired(key: Detection | OtherKey) -> str:
    return _RETIRED.get(key.key_retired_reason, _RETIRED[None])


def _miss(result: Detection) -> Iterator[str]:
    if is_borderline(result):
        yield (
            f"The result is borderline, and chance cannot be ruled out: {_how_few(result.log10_p)} unmarked "
            "texts would score this high, which is not rare enough for a verdict. More text may settle it."
        )
    if result.verdict == "too_short":
        yield "There is too little text to judge."
    elif _is_short(result):
        yield "There is so little text to score that a miss does not mean much."
    elif result.scored_tokens * _WORDS_A_TOKEN >= _LONG_WORDS:
        yield "In a text this long, one marked paragraph can be missed. Check a doubtful paragraph by itself."
    elif not is_borderline(result):
        yield "The text scores as unmarked writing can, and so can a text with a few marked sentences."
    if _is_short(result):
        yield (
            f"In tests, about half of marked replies were found at {_words_for_half(result)} words, and "
            "finding most took three times that."
        )


def exclusion(excluded: Excluded) -> str:
    named = f"the excluded text, which begins “{excluded.opening}”"
    if not excluded.spans:
        return f"Nothing here matches {named}."
    return f"Before scoring, {counted(excluded.length, 'character')} were taken out that match {named}."


def shared(others: int) -> str:
    return (
        f"This text has a passage in common with {counted(others, 'other marked text')}, and its verdict may "
        "rest on that passage alone."
    )


def tally_of_shared(results: int) -> str:
    return (
        f"Marked results that have a passage in common with another: {results:,}. Such a passage can be all "
        "that is marked in them, so do not count them as separate findings yet. If it is a task sheet or a "
        "quoted source, exclude it and check again."
    )


def figures(result: Detection) -> Iterator[str]:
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
    if result.method == "weights":
        yield "The p-value gives more weight to tokens that, judging by the text, were a free choice."
    for key in result.other_keys or ():
        yield f"Under key {key.key_id}, p = {_probability(key.log10_p, result.threshold)}."
    if result.count_only_keys:
        yield (
            "The model does not fit these keys, which were tried without it: "
            f"{', '.join(result.count_only_keys)}."
        )
    if result.certified_edits:
        yield f"The verdict provably survives any {counted(result.certified_edits, 'token edit')}."
    if result.excluded:
        yield f"The SHA-256 of the excluded text is {result.excluded.sha256}. No edits are certified."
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
