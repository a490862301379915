"""Attacks that need no model. Each maps a reply to token ids, the same on every run."""

from collections.abc import Callable

import numpy as np

from benchmarks.evaluation.arms import VOCABULARY
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.studies import SMALL, tokenizer_named
from dipmark_vllm.measure.edits import without_words

Edit = Callable[[Reply], list[int]]


def replace_tokens(share: float) -> Edit:
    def edit(reply: Reply) -> list[int]:
        rng, count = np.random.default_rng([reply.prompt, *reply.ids]), len(reply.ids)
        return (
            np.where(rng.random(count) < share, rng.integers(VOCABULARY, size=count), reply.ids)
            .astype(int)
            .tolist()
        )

    return edit


def delete_words(share: float) -> Edit:
    def edit(reply: Reply) -> list[int]:
        rng, tokenizer = np.random.default_rng([reply.prompt, *reply.ids]), tokenizer_named(SMALL)
        text = without_words(tokenizer.decode(reply.ids), share, rng.random)
        return tokenizer.encode(text, add_special_tokens=False)

    return edit


def second_half(reply: Reply) -> list[int]:
    return reply.ids[len(reply.ids) // 2 :]
