"""A result in plain words, for the terminal and the page alike."""

import math
from collections import Counter

from dipmark_vllm.detect.result import Detection

HEADLINES = {
    "watermarked": "Watermark found",
    "not_detected": "No watermark found",
    "too_short": "Too short to tell",
    "error": "Could not be checked",
}
MEANING = (
    "A mark shows that some of the wording came from a model that used this key. It is grounds for a "
    "conversation, not proof of misconduct, and it does not make the text false.",
    "No mark does not show that a person wrote the text: it may be short, edited, predictable, or from "
    "another model.",
)


def probability(log10_p: float) -> str:
    """Two digits, also where a float would underflow."""
    if log10_p > -300:
        return f"{10**log10_p:.2g}"
    return f"{10 ** (log10_p % 1):.2g}e{math.floor(log10_p)}"


def findings(result: Detection) -> list[str]:
    """Sentences that back the headline."""
    if result.error is not None:
        return [f"{result.error[:1].upper()}{result.error[1:]}."]
    lines = [
        f"p = {probability(result.log10_p)}, against a threshold of {result.threshold:g}.",
        f"{result.green:,} of {result.trials:,} outcomes are green, in {result.scored_tokens:,} tokens.",
    ]
    if result.verdict == "watermarked":
        lines.append(f"The mark is that of key {result.key_id}{', which is retired' * result.key_retired}.")
    if edits := result.certified_edits:
        lines.append(f"The verdict provably survives any {edits:,} token edit{'s' * (edits > 1)}.")
    if result.repaired:
        lines.append("Wrapping, spacing or smart quotes were undone first; the p-value allows for that.")
    if paper := result.paper:
        bound, corrected = probability(paper.log10_kl_bound), probability(paper.best_gamma_log10_p)
        lines.append(f"The paper's score Φ is {paper.phi:.3f}, with a KL bound of {bound}.")
        lines.append(f"Its best separator is γ = {paper.best_gamma}, with a corrected p = {corrected}.")
    return lines


def summary(verdicts: Counter[str], threshold: float) -> str:
    checked = verdicts.total() - verdicts["error"]
    return (
        f"{checked:,} checked: {verdicts['watermarked']:,} watermarked, {verdicts['not_detected']:,} not "
        f"detected, {verdicts['too_short']:,} too short. Errors: {verdicts['error']:,}.\n"
        f"Chance alone would give up to {checked * threshold:,.3g} alarms, on average, in this many texts."
    )
