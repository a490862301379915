"""The detectors of Kuditipudi et al. (2023) and Hu et al. (2023), restated from their papers."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from benchmarks.evaluation.arms import ARMS, Floats
from benchmarks.evaluation.generate import Setting
from dipmark_vllm.scheme import scored_positions

_PERTURBATIONS = np.arange(11) / 10  # the grid of total variations over which Hu's score is searched

_network = cache(lambda name: AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval())


def plain_cost(key: int, ids: list[int]) -> float:
    """EXP's statistic: the cheapest match of the text, token by token, with a stretch of the key sequence."""
    matches, stretches = _match_costs(key, ids)
    return float(np.take_along_axis(matches.T, stretches, axis=1).sum(axis=0).min())


def alignment_cost(key: int, ids: list[int]) -> float:
    """EXP-edit's statistic: the same, where an insertion or a deletion costs nothing."""
    matches, stretches = _match_costs(key, ids)
    cheapest = np.zeros((len(ids) + 1, len(matches)), np.float32)
    for column in matches.T:
        cheapest[1:] = np.minimum(cheapest[1:], cheapest[:-1] + column[stretches])
        np.minimum.accumulate(cheapest, axis=0, out=cheapest)
    return float(cheapest[-1].min())


def _match_costs(key: int, ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """ln(1 − ξ) by [place in the key, token of the text], and those places by [step, shift]."""
    arm = ARMS["kuditipudi"]
    matches = np.log1p(-arm.uniforms(key, np.arange(arm.length), ids)).astype(np.float32)
    return matches, (np.arange(len(ids))[:, None] + np.arange(arm.length)) % arm.length


def permutation_p(cost: float, reference: Floats) -> float:
    """`reference` has the costs of unmarked texts of the same length, each under a fresh key."""
    return (1 + np.sum(reference <= cost)) / (1 + len(reference))


@torch.inference_mode()
def likelihood_p(key: int, ids: list[int], prompt: list[int], model: str, setting: Setting) -> float:
    """Hu's maximin likelihood ratio. It is given the model, the prompt and the sampling settings."""
    arm, network = ARMS["hu"], _network(model)
    logits = network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].float()
    logits[:, network.config.eos_token_id] = -torch.inf  # as in the study that wrote these texts
    top, candidates = logits.topk(setting.top_k)
    p = TopPLogitsWarper(setting.top_p)(None, top / setting.temperature).softmax(-1).numpy()

    scores = np.zeros(len(_PERTURBATIONS))
    for place in scored_positions(np.array(ids), arm.window):
        tokens = candidates[place].numpy()
        column = arm.choice(key, ids[place - arm.window : place], tokens, p[place])
        chance = float(p[place, column])
        kept = np.maximum(1 - _PERTURBATIONS, chance)  # the picked token's mass, after the perturbation
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = kept / chance if tokens[column] == ids[place] else (1 - kept) / (1 - chance)
            scores += np.log(np.nan_to_num(ratio, nan=1.0))
    return min(len(_PERTURBATIONS) * float(np.exp(-scores.max())), 1.0)
