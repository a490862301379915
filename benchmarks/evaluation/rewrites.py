"""Attacks that need a model: paraphrase, and translation into German and back."""

import re
from functools import lru_cache, partial
from pathlib import Path

from transformers import AutoModelForSeq2SeqLM

from benchmarks.evaluation.generate import Reply, generate
from benchmarks.evaluation.studies import LARGE, SMALL, USUAL, chat_ids, model_named, stored, tokenizer_named

T5, FLAN = "google-t5/t5-small", "google/flan-t5-base"  # T5 cannot translate into English
REWRITTEN_ARMS = ("layered", "gumbel")
REPLIES_AN_ARM = 24
SHORTEST = 100  # tokens

seq2seq_named = lru_cache(2)(lambda name: AutoModelForSeq2SeqLM.from_pretrained(name, dtype="bfloat16"))


def paraphrase(texts: list[str]) -> list[str]:
    request = "Rewrite this text in different words, and keep all of its meaning.\n\n{}"
    replies = [Reply("unmarked", 0, number) for number in range(len(texts))]
    generate(model_named(LARGE), replies, [chat_ids(LARGE, request.format(t)) for t in texts], USUAL, 300)
    return [tokenizer_named(LARGE).decode(reply.ids) for reply in replies]


def round_trip(texts: list[str]) -> list[str]:
    # Both models take a sentence at a time. Odd parts are the spaces between sentences.
    parts = [re.split(r"((?<=[a-z][.!?]) +|\s*\n\s*)", text) for text in texts]
    english = sorted(
        {sentence for text in parts for sentence in text[::2] if sentence}, key=lambda s: (len(s), s)
    )
    back = _translate(FLAN, "German to English", _translate(T5, "English to German", english))
    translated = dict(zip(english, back, strict=True))
    return ["".join(translated.get(part, part) for part in text) for text in parts]


def _translate(name: str, direction: str, sentences: list[str]) -> list[str]:
    tokenizer, translations = tokenizer_named(name), []
    for first in range(0, len(sentences), 64):
        batch = [f"translate {direction}: {sentence}" for sentence in sentences[first : first + 64]]
        inputs = tokenizer(batch, return_tensors="pt", padding=True)
        ids = seq2seq_named(name).generate(**inputs, max_new_tokens=inputs.input_ids.shape[1] * 3 // 2)
        translations += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return translations


def run_rewrites(replies: list[Reply], folder: Path) -> dict[str, list[tuple[Reply, list[int]]]]:
    """For each attack, some of the replies, each with the token ids of its rewritten text."""
    tokenizer, rewritten = tokenizer_named(SMALL), {}
    for name, attack in {"paraphrase": paraphrase, "round trip": round_trip}.items():
        pairs = rewritten.setdefault(name, [])
        for arm in REWRITTEN_ARMS:
            long = {
                reply.prompt: reply for reply in replies if reply.arm == arm and len(reply.ids) >= SHORTEST
            }
            chosen = [long[prompt] for prompt in sorted(long)[:REPLIES_AN_ARM]]
            if chosen:
                originals = [tokenizer.decode(reply.ids) for reply in chosen]
                texts = stored(folder / name / f"{arm}.json", partial(attack, originals))
                pairs += zip(chosen, tokenizer(texts, add_special_tokens=False).input_ids, strict=True)
    return rewritten
