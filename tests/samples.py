"""Texts that the detector's tests share."""

import json
from pathlib import Path

from benchmarks import processes
from benchmarks.texts import marked_ids, word_tokens
from tests.support import DATA, program

FROZEN = DATA / "format1"
JOURNEYS = DATA / "journeys"
PARTS = DATA / "parts"
# Written by SmolLM2-135M-Instruct under `dipmark serve`, with the tests' secret.
REPLIES = [json.loads(line) for line in (FROZEN / "replies.jsonl").read_text("utf-8").splitlines()]
MARKED = REPLIES[0]["text"]
HUMAN = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())


def simulated(key, tokens, free=0.6, seed=0):
    """The token ids of a reply that `key` marked."""
    return marked_ids(key.watermark, word_tokens(key.tokenizer), (1, tokens), free, seed)[0].tolist()


def parsed(output):
    return [json.loads(line) for line in output.splitlines()]


def browser_page(**options):
    return processes.browser_page(program("chromium"), **options)
