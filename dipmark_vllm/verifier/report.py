"""The HTML report, and the verifier's page, which shows the same sections."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dipmark_vllm.detect.result import Detection
from dipmark_vllm.verifier import wording

_CHART_WIDTH, _CHART_HEIGHT = 700, 130


@dataclass(frozen=True)
class Section:
    """One text and its result, which should have been asked for with a `detail`."""

    title: str
    text: object  # shown only if it is a string
    result: Detection

    @property
    def length(self) -> int:
        return len(self.text) if isinstance(self.text, str | list) else 0

    def runs(self) -> Iterator[tuple[str, bool, float | None]]:
        """The text in runs: whether each is in a passage, and its share of green where tokens are shown."""
        assert isinstance(self.text, str)
        passages, tokens = self.result.passages, self.result.tokens or []
        opens = {passage.end: False for passage in passages} | {passage.start: True for passage in passages}
        shares = {end: None for _, end, _ in tokens} | {start: share for start, _, share in tokens}
        cuts = sorted({0, *opens, *shares})
        marked, share = False, None
        for start, end in zip(cuts, [*cuts[1:], None], strict=True):
            marked, share = opens.get(start, marked), shares.get(start, share)
            if run := self.text[start:end]:
                yield run, marked, share

    def chart(self) -> dict[str, Any]:
        """The curve, in the coordinates of its SVG."""
        curve = self.result.curve or []
        low = min(-3.0, *(z for _, z in curve))
        high = max(4.5, *(z + 0.5 for _, z in curve))

        def x(offset: float) -> float:
            return round(offset / self.length * _CHART_WIDTH, 1)

        def y(z: float) -> float:
            return round((high - z) / (high - low) * _CHART_HEIGHT, 1)

        return {
            "width": _CHART_WIDTH,
            "height": _CHART_HEIGHT,
            "points": " ".join(f"{x(offset)},{y(z)}" for offset, z in curve),
            "passages": [
                (x(passage.start), x(passage.end - passage.start)) for passage in self.result.passages
            ],
            "chance": (y(2), y(-2) - y(2)),
            "y_ticks": [(y(z), z) for z in range(-2, int(high) + 1, 2) if z % (2 + int(high) // 10 * 2) == 0],
            "x_ticks": [(x(self.length * n / 4), f"{self.length * n // 4:,}") for n in range(5)],
        }


@cache
def _templates() -> Environment:
    loader = PackageLoader("dipmark_vllm.verifier")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.globals["wording"] = wording
    return templates


def report_page(sections: Iterable[Section]) -> Iterator[str]:
    """A page that loads nothing and runs nothing, in pieces as the sections arrive."""
    return _templates().get_template("report.html").generate(sections=sections)


def report_section(section: Section) -> str:
    return _templates().get_template("section.html").render(section=section)


def verifier_page(nonce: str, needs_key: bool, allow_tokens: bool) -> str:
    return (
        _templates()
        .get_template("verifier.html")
        .render(nonce=nonce, needs_key=needs_key, allow_tokens=allow_tokens)
    )
