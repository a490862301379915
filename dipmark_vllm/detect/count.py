"""The statistic of docs/format.md: the number of green outcomes, with every token weighted alike."""

from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.statistic import Candidates, Floats, Integers, Statistic
from dipmark_vllm.scheme import Watermark, log_binomial_tail


class Count(Statistic):
    method = "count"

    def __init__(self, positions: Positions) -> None:
        super().__init__(positions)
        self._candidates = Candidates(positions, positions.places)

    def scores(self, watermark: Watermark) -> Integers:
        return self._candidates.green(watermark)

    def weights(self, starts: Integers, lengths: Integers) -> tuple[Integers, Integers]:
        return lengths, lengths

    def log_tail(self, watermark: Watermark, totals: Integers, starts: Integers, ends: Integers) -> Floats:
        trials = (ends - starts) * watermark.trials_per_token
        return log_binomial_tail(totals, trials, watermark.green_chance)
