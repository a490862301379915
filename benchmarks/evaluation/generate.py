"""Sampling replies under several watermarks in one batch, with what the model thought at each step."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel, TopPLogitsWarper

from benchmarks.evaluation.arms import ARMS
from benchmarks.evaluation.decoder import Decoder

TOP_K = 50  # Transformers' default, shared by every arm and setting


@dataclass(frozen=True)
class Setting:
    temperature: float
    top_p: float = 1.0
    top_k: int = TOP_K
    min_p: float = 0.0

    def __str__(self) -> str:
        top_p = f", top-p {self.top_p}" if self.top_p < 1 else ""
        min_p = f", min-p {self.min_p}" if self.min_p else ""
        return f"T={self.temperature}{top_p}{min_p}"


@dataclass
class Reply:
    arm: str
    key: int
    prompt: int
    ids: list[int] = field(default_factory=list)  # without the end-of-text token
    # One entry a token:
    log_p: list[float] = field(default_factory=list)  # under the model, at T=1 and untruncated
    entropy: list[float] = field(default_factory=list)  # of the distribution that is marked
    disagreement: list[float] = field(default_factory=list)  # the chance that two unmarked draws differ
    marked_disagreement: list[float] = field(default_factory=list)  # the same for two under this key


@torch.inference_mode()
def generate(
    model: PreTrainedModel,
    replies: list[Reply],
    prompts: list[list[int]],
    setting: Setting,
    max_tokens: int,
    may_end: bool = True,
) -> None:
    """Fill in each reply, from the prompt at the same index."""
    members = defaultdict(list)
    for row, reply in enumerate(replies):
        members[reply.arm, reply.key].append(row)
    groups = [(rows, ARMS[arm].marker(key)) for (arm, key), rows in members.items()]
    count, end = len(replies), model.config.eos_token_id
    ids = torch.tensor([prompt[-1:] for prompt in prompts])
    unfinished = torch.ones(count, dtype=torch.bool)
    top, candidates = torch.zeros(count, TOP_K), torch.arange(TOP_K).repeat(count, 1)
    decoder, steps = Decoder(model, prompts), []
    while True:
        log_model = decoder.logits.log_softmax(-1, dtype=torch.float32)
        if not may_end:
            log_model[:, end] = -torch.inf
        top[decoder.rows], candidates[decoder.rows] = log_model.topk(TOP_K)
        top[:, setting.top_k :] = -torch.inf
        scaled = top / setting.temperature
        scaled[(scaled - scaled[:, :1]).exp() < setting.min_p] = -torch.inf
        log_p = TopPLogitsWarper(setting.top_p)(ids, scaled).log_softmax(-1)
        log_p[~unfinished, 1:] = -torch.inf  # a certain token costs the markers nothing
        log_p[~unfinished, 0] = 0
        marked, running = log_p.clone(), unfinished.tolist()
        for rows, mark in groups:
            if any(running[row] for row in rows):
                at = torch.tensor(rows)
                marked[at] = mark(ids[at], candidates[at], log_p[at])
        p, q = log_p.exp(), marked.softmax(-1)
        column = torch.multinomial(q, 1)
        ids = torch.cat([ids, candidates.gather(1, column)], 1)
        facts = (
            top.gather(1, column)[:, 0],
            torch.special.entr(p).sum(1),
            1 - (p * p).sum(1),
            1 - (q * q).sum(1),
        )
        steps.append(torch.stack(facts, 1))
        unfinished &= ids[:, -1] != end
        if len(steps) == max_tokens or not unfinished.any():
            break
        decoder.advance(ids[:, -1], unfinished)
    for reply, tokens, table in zip(replies, ids[:, 1:].tolist(), torch.stack(steps, 2), strict=True):
        reply.ids = tokens[: [*tokens, end].index(end)]
        columns = table[:, : len(reply.ids)].double().round(decimals=4).tolist()
        reply.log_p, reply.entropy, reply.disagreement, reply.marked_disagreement = columns
