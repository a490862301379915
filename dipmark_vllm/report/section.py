"""One text and its result, as the report, the page and the terminal show them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from dipmark_vllm.detect.result import Detection, Passage, Range
from dipmark_vllm.detect.texts import MEMBER_GAP, Pool, content_of
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report import wording
from dipmark_vllm.report.summary import SummaryRow

_LONGEST_WORD = 24  # characters; text without spaces is cut anywhere
_WORD_END = re.compile(rf"\S{{0,{_LONGEST_WORD}}}(?!\S)")
_CHANCE_Z = 2


class Run(NamedTuple):
    """A stretch of text that is shown in one way."""

    text: str
    opens_mark: bool
    closes_mark: bool
    label: str  # whose mark it is, where that needs saying
    quotes: list[int]  # the numbers of the quoted sentences that begin here
    is_excluded: bool
    green_share: float | None


class Quote(NamedTuple):
    label: str
    start: int
    words: str


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"


@dataclass(frozen=True)
class Section:
    record: Record
    result: Detection
    key_ids: Sequence[str] = ()
    checked_at: str = ""
    anchor: str = ""
    signed: str | None = None
    is_pasted: bool = False
    signing_error: str | None = None
    parts: Sequence["Section"] = ()  # the comments, quotations and so on that go with this text
    prints: Sequence[int] = ()  # for a page that compares texts across requests

    @cached_property
    def text(self) -> str | None:
        """None for token ids, and for what could not be read."""
        content = content_of(self.record.text)
        return content if isinstance(content, str) and self.result.error is None else None

    @property
    def length(self) -> int:
        """In the unit of the result's offsets."""
        given = self.record.text
        if isinstance(given, Pool):
            return len(given) + len(MEMBER_GAP) * (len(given.members) - 1)
        return 0 if isinstance(given, Exception) else len(given)

    @property
    def sha256(self) -> str:
        return hashlib.sha256((self.text or "").encode(errors="surrogatepass")).hexdigest()

    @cached_property
    def row(self) -> SummaryRow:
        row = SummaryRow.of(self.record, self.length, self.result, self.checked_at, self.anchor)
        return replace(row, parts=[part.row for part in self.parts], prints=list(self.prints))

    @property
    def findings(self) -> list[str]:
        scope = [wording.NOT_THE_AUTHORS] if self.record.part else []
        return [*scope, *wording.findings(self.record, self.result, self.length)]

    @property
    def marked_parts(self) -> list[str]:
        return [part.row.part for part in self.parts if part.row.is_marked]

    @property
    def notable_parts(self) -> list["Section"]:
        return [part for part in self.parts if not part.holds_nothing(self.result.warnings)]

    @property
    def quiet_parts(self) -> list[str]:
        """They are only named."""
        return [part.row.part for part in self.parts if part.holds_nothing(self.result.warnings)]

    def holds_nothing(self, warnings_told: Sequence[str] = ()) -> bool:
        is_negative = self.result.verdict in ("not_detected", "too_short")
        has_news = wording.is_borderline(self.result) or not set(self.result.warnings) <= set(warnings_told)
        return is_negative and not has_news

    @cached_property
    def quotes(self) -> list[Quote]:
        """Each key's strongest sentence."""
        if self.text is None:
            return []
        strongest: dict[str, Passage] = {}
        for passage in sorted(self.result.passages, key=attrgetter("z_score"), reverse=True):
            strongest.setdefault(passage.key_id, passage)
        spans = [
            (passage, passage.strongest or (passage.start, passage.end)) for passage in strongest.values()
        ]
        return [Quote(self.label_of(passage), span[0], self.excerpt(span)) for passage, span in spans]

    def label_of(self, passage: Passage) -> str:
        """Its member and its key, where there is more than one."""
        member = self._member_of(passage)
        labels = [
            member is not None and self.record.members[member],
            self.result.other_keys and f"key {passage.key_id}",
        ]
        return ", ".join(str(label) for label in labels if label)

    def span_of(self, passage: Passage) -> Range:
        """In its own member, if that is named."""
        member = self._member_of(passage)
        offset = 0 if member is None else self._member_starts[member]
        return passage.start - offset, passage.end - offset

    def _member_of(self, passage: Passage) -> int | None:
        return passage.member if self.record.members else None

    @cached_property
    def _member_starts(self) -> list[int]:
        assert isinstance(self.record.text, Pool)
        return self.record.text.starts

    def excerpt(self, span: Range | None = None, limit: int = 280) -> str:
        """A span, or the whole text, with its middle left out where it is long."""
        assert self.text is not None
        start, end = span or (0, len(self.text))
        kept = self.text[start:end]
        if end - start > limit:
            opening = self.text[start : self._word_end(start + limit * 2 // 3)]
            closing = self.text[self._word_start(end - limit // 3) : end]
            kept = f"{opening} … {closing}"
        # Line breaks stay, because each paragraph has its own direction.
        return "\n".join(" ".join(line.split()) for line in kept.splitlines() if line.strip())

    def runs(self) -> Iterator[Run]:
        assert self.text is not None
        labels_from = self._labels_from()
        gaps = self.result.excluded.spans if self.result.excluded else []
        excluded_from = {end: False for _, end in gaps} | {start: True for start, _ in gaps}
        tokens = self.result.tokens or []
        share_from: dict[int, float | None] = {end: None for _, end, _ in tokens}
        share_from.update({start: share for start, _, share in tokens})
        quotes_at = defaultdict(list)
        for number, quote in enumerate(self.quotes, 1):
            quotes_at[quote.start].append(number)

        cuts = sorted({0, *labels_from, *excluded_from, *share_from, *quotes_at})
        labels: list[str] = []
        is_excluded, share = False, None
        for start, end in zip(cuts, [*cuts[1:], None], strict=True):
            labels = labels_from.get(start, labels)
            is_excluded = excluded_from.get(start, is_excluded)
            share = share_from.get(start, share)
            if text := self.text[start:end]:
                opens, closes = (bool(labels) and edge in labels_from for edge in (start, end))
                label = " and ".join(filter(None, labels))
                yield Run(text, opens, closes, label, quotes_at[start], is_excluded, share)

    def _labels_from(self) -> dict[int, list[str]]:
        """At each edge, the labels of the passages that go on from there. Two keys' can overlap."""
        starting = defaultdict(list)
        for passage in self.result.passages:
            starting[passage.start].append(passage)
        labels_from = {}
        ongoing: list[Passage] = []
        for edge in sorted({*starting, *(passage.end for passage in self.result.passages)}):
            ongoing = [passage for passage in [*ongoing, *starting[edge]] if passage.end > edge]
            labels_from[edge] = [self.label_of(passage) for passage in ongoing]
        return labels_from

    def chart(self) -> dict[str, Any]:
        """The curve, in percent of its SVG's width and height."""
        curve = self.result.curve or []
        low = min(-3.0, *(z for _, z in curve))
        high = max(4.5, *(z + 0.5 for _, z in curve))

        def x(offset: float) -> float:
            return round(100 * offset / self.length, 2)

        def y(z: float) -> float:
            return round(100 * (high - z) / (high - low), 2)

        return {
            "points": " ".join(f"{x(offset)},{y(z)}" for offset, z in curve),
            "passages": [
                (x(passage.start), x(passage.end - passage.start)) for passage in self.result.passages
            ],
            "chance_top": y(_CHANCE_Z),
            "chance_height": round(y(-_CHANCE_Z) - y(_CHANCE_Z), 2),
        }

    def _word_start(self, offset: int) -> int:
        assert self.text is not None
        if self.text[offset : offset + 1].isspace():  # a token begins with the space before its word
            return offset + 1
        backwards = self.text[max(offset - _LONGEST_WORD - 1, 0) : offset][::-1]
        rest = _WORD_END.match(backwards)
        return offset - rest.end() if rest else offset

    def _word_end(self, offset: int) -> int:
        assert self.text is not None
        is_inside_a_word = not self.text[offset - 1 : offset].isspace()
        rest = _WORD_END.match(self.text, offset) if is_inside_a_word else None
        return rest.end() if rest else offset


class Gatherer:
    """Hands each section to `show`, with the parts that follow it under the same label."""

    def __init__(self, show: Callable[[Section], None]) -> None:
        self._show = show
        self._held: list[Section] = []

    def add(self, section: Section) -> None:
        if self._held and not _is_part_of(section.record, self._held[0].record):
            self.flush()
        self._held.append(section)

    def flush(self) -> None:
        if self._held:
            (first, *parts), self._held = self._held, []
            self._show(replace(first, parts=parts))


def _is_part_of(record: Record, text: Record) -> bool:
    label = attrgetter("source", "line", "id", "choice", "turn")
    return record.part is not None and label(record) == label(text)
