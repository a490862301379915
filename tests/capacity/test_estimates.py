"""The estimator, on simulated replies whose truth is known."""

import numpy as np
import pytest

from dipmark_vllm.measure.capacity.estimates import estimate, ratios
from dipmark_vllm.measure.capacity.observation import LENGTHS, Observation


def replies(rng, prompts, median=60, samples=1, longest=300):
    """A prompt's replies are detected from a log-normal length on, and end at an unrelated one."""
    made = []
    for prompt in range(prompts):
        needed, tokens = median * rng.lognormal(0, 0.5), int(rng.integers(20, longest))
        counts = {"tokens": tokens, "words": tokens // 2, "keyed": tokens, "repeated": tokens // 10}
        reply = Observation(
            prompt=prompt,
            entropy=tokens * 50 / needed,
            signal=10,
            text_signal=9,
            detected=tokens >= needed,
            detected_by_tokens=[length >= needed for length in LENGTHS if length <= tokens],
            detected_by_words=[2 * length >= needed for length in LENGTHS if length <= tokens // 2],
            **counts,
        )
        made += [reply] * samples
    return made


def test_lengths_are_found_although_many_replies_end_sooner():
    figures, _ = estimate(replies(np.random.default_rng(0), 2000, median=100))
    assert figures["tokens_for_50"].value == pytest.approx(100, rel=0.05)
    assert figures["words_for_50"].value == pytest.approx(50, rel=0.05)
    assert figures["tokens_for_95"].value == pytest.approx(100 * np.exp(0.5 * 1.645), rel=0.1)
    assert figures["retokenising_loss"].value == pytest.approx(0.1)


def test_a_length_beyond_the_replies_is_not_made_up():
    figures, curves = estimate(replies(np.random.default_rng(0), 50, median=5000))
    assert figures["tokens_for_50"].value is None
    assert all(rate.value == 0 < rate.high for rate in curves["tokens"])


@pytest.mark.slow
@pytest.mark.parametrize(("unseen_median", "holds"), [(60, True), (100, False)], ids=["same", "control"])
def test_intervals_hold_for_unseen_prompts(unseen_median, holds):
    rng, inside = np.random.default_rng(1), []
    for _ in range(60):
        seen, unseen = (estimate(replies(rng, 80, median))[0] for median in (60, unseen_median))
        inside.append(
            [seen[n].low <= unseen[n].value <= seen[n].high for n in ("tokens_for_50", "entropy_per_word")]
        )
    assert list(np.mean(inside, axis=0) >= 0.88) == [holds, holds]


def test_repeating_a_prompts_reply_narrows_nothing():
    once, five_times = (estimate(replies(np.random.default_rng(2), 40, samples=n))[0] for n in (1, 5))
    for name in once.keys() - {"retokenising_loss"}:  # whose floor counts tokens
        assert five_times[name].model_dump() == pytest.approx(once[name].model_dump())


def test_a_loss_that_was_never_seen_is_not_ruled_out():
    lossless = [r.model_copy(update={"text_signal": r.signal}) for r in replies(np.random.default_rng(0), 30)]
    loss = estimate(lossless)[0]["retokenising_loss"]
    assert loss.value == 0 and 0.001 < loss.high < 0.05


def test_a_comparison_tells_a_change_from_noise():
    rng = np.random.default_rng(3)
    before, same, worse = (replies(rng, 200, median) for median in (60, 60, 120))
    unchanged, doubled = (ratios(before, after)["tokens_for_50"] for after in (same, worse))
    assert unchanged.low < 1 < unchanged.high < doubled.low < 2 < doubled.high


@pytest.mark.parametrize("prompts", [1, 4])
def test_too_few_prompts_give_no_interval(prompts):
    figures, curves = estimate(replies(np.random.default_rng(4), prompts, samples=9))
    assert figures["entropy_per_token"].value > 0
    assert all(figure.low is None for figure in figures.values()) and not curves["tokens"]
