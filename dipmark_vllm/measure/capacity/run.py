"""A finished run: what `--json` prints, and what `--compare` reads back."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.measure.capacity.conditions import Conditions
from dipmark_vllm.measure.capacity.estimates import AFTER, Estimate, Rate, Unit, estimate, ratios
from dipmark_vllm.measure.capacity.observation import Observation
from dipmark_vllm.measure.capacity.prompts import read_text

WITH_MODEL = "_with_model"  # the ending of a figure's name, for the second detector

_OF_DETECTION = ("replies_detected", AFTER, "tokens_for_", "words_for_")


class Cell(BaseModel):
    """One group of prompts at one temperature. Cells are never pooled: no deployment is their average."""

    group: str
    temperature: float
    figures: dict[str, Estimate] = {}
    detection: dict[Unit, list[Rate]] = {}
    detection_with_model: dict[Unit, list[Rate]] = {}
    ratio_to_before: dict[str, Estimate] | None = None
    replies: list[Observation] = Field(min_length=1)

    def model_post_init(self, _: object) -> None:
        self.figures, self.detection = estimate(self.replies)
        if helped := self.as_the_model_saw():
            figures, self.detection_with_model = estimate(helped)
            self.figures |= _of_the_model(figures)

    def as_the_model_saw(self) -> list[Observation]:
        """The replies with the second detector's verdicts. It is empty where there was none."""
        return [reply.model_copy(update=dict(reply.with_model)) for reply in self.replies if reply.with_model]

    def ratios_to(self, earlier: "Cell") -> dict[str, Estimate]:
        by_count = ratios(earlier.replies, self.replies)
        before, after = earlier.as_the_model_saw(), self.as_the_model_saw()
        return by_count | _of_the_model(ratios(before, after)) if before and after else by_count


def _of_the_model(figures: dict[str, Estimate]) -> dict[str, Estimate]:
    return {name + WITH_MODEL: figure for name, figure in figures.items() if name.startswith(_OF_DETECTION)}


class Run(BaseModel):
    format: Literal[1] = 1
    model: str
    scheme: str
    threshold: float
    top_p: float
    top_k: int
    max_tokens: int
    detector_model: str | None = None
    conditions: Conditions | None = None  # earlier releases did not save them
    left_out: dict[str, int] = {}  # how many replies, by cause
    cells: list[Cell] = Field(min_length=1)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(read_text(path))
        except ValidationError:
            raise DipmarkError(f"{path} is not a run saved by `dipmark capacity --output`.") from None

    def cell(self, group: str, temperature: float) -> Cell | None:
        return next((c for c in self.cells if (c.group, c.temperature) == (group, temperature)), None)

    def compare_with(self, before: "Run | None") -> None:
        for cell in self.cells:
            earlier = before.cell(cell.group, cell.temperature) if before else None
            cell.ratio_to_before = cell.ratios_to(earlier) if earlier else None
