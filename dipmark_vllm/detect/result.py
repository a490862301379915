"""What the detector says about one text. The field names are those of `dipmark detect --json`."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Verdict = Literal["watermarked", "not_detected", "too_short", "error"]
Method = Literal["count", "weights", "model"]
Detail = Literal["curve", "tokens"]  # "tokens" includes the curve
Range = tuple[int, int]  # a start and an end, in the unit of a passage's


@dataclass(slots=True)
class Passage:
    """Whole sentences that carry a mark: `text[start:end]` of the text as given, or that slice of its ids."""

    start: int
    end: int
    key_id: str = ""
    strongest: tuple[int, int] | None = None  # the start and end of its sentence with the most evidence
    z_score: float = 0.0  # of that sentence
    member: int | None = None  # of a pool: which one holds the passage, counted from 0


@dataclass(slots=True)
class OtherKey:
    """A key that also reaches the threshold, though another one fits better."""

    key_id: str
    log10_p: float
    key_retired: bool = False
    key_retired_reason: str | None = None
    key_tenant: str | None = None


@dataclass(slots=True)
class Excluded:
    """A text that was taken out before scoring."""

    sha256: str
    opening: str  # its first words
    spans: list[Range]  # where its wording stood in the text that was checked

    @property
    def length(self) -> int:
        return sum(end - start for start, end in self.spans)


@dataclass(slots=True)
class PaperScore:
    """The paper's own statistics, over the whole text."""

    phi: float  # Φ at the key's γ
    kl_bound: float  # its tail bound, uncorrected
    log10_kl_bound: float
    best_gamma: float  # of several separators
    best_gamma_phi: float
    best_gamma_log10_p: float  # corrected for separators, keys and readings


@dataclass(slots=True)
class Detection:
    verdict: Verdict
    p_value: float  # corrected for all that was searched; 0.0 below 1e-323, where `log10_p` goes on
    log10_p: float
    key_id: str  # the key that fits best, whatever the verdict
    scored_tokens: int
    green: int
    trials: int
    z_score: float
    threshold: float
    method: Method = "count"  # the statistic that gave the p-value and the z-score
    model: str | None = None  # the one that read the text for this key, whichever statistic won
    count_only_keys: list[str] | None = None  # those that the detector's model does not fit
    key_retired: bool = False
    key_retired_reason: str | None = None  # "routine" or "leaked", where one was recorded
    key_tenant: str | None = None  # only of a mark that was found, as a miss points to nobody
    other_keys: list[OtherKey] | None = None
    repaired: bool = False  # the figures are those of a further reading
    warnings: list[str] = field(default_factory=list)
    certified_edits: int = 0
    passages: list[Passage] = field(default_factory=list)  # empty where the mark cannot be located
    excluded: Excluded | None = None
    shared_with: int | None = None  # other marked texts of its batch that have a passage in common with it
    paper: PaperScore | None = None
    curve: list[tuple[int, float]] | None = None  # offset, and the z-score of the tokens around it
    tokens: list[tuple[int, int, float]] | None = None  # start, end, share of green outcomes
    error: str | None = None

    @classmethod
    def failure(cls, error: object) -> Self:
        """Stands in a batch for a record that could not be checked."""
        return cls("error", math.nan, math.nan, "", 0, 0, 0, math.nan, math.nan, error=str(error))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. A failure has `error` alone, so that no program takes it for a clean text."""
        if self.error is not None:
            return {"error": self.error}
        fields = _set_fields(self)
        fields["passages"] = [_set_fields(passage) for passage in self.passages]
        for passage in fields["passages"]:
            if "strongest" in passage:
                passage["strongest"] = list(passage["strongest"])
        if self.other_keys:
            fields["other_keys"] = [_set_fields(key) for key in self.other_keys]
        if self.excluded:
            fields["excluded"] = _set_fields(self.excluded)
        if self.paper:
            fields["paper"] = _set_fields(self.paper)
        return fields


def _set_fields(record: Any) -> dict[str, Any]:
    # `dataclasses.asdict` takes longer than detection does.
    return {name: value for name in record.__slots__ if (value := getattr(record, name)) is not None}
