"""What pagination adds to a text: running heads, page and line numbers, and breaks in mid-sentence."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise

from dipmark_vllm.reading.blocks import Block

_EDGE_BLOCKS = 2  # at the top and at the bottom of a page, among which a running head can be
_LONGEST_HEAD = 120
_FEWEST_LINE_NUMBERS = 5
_LONGEST_LINE = 200
_NUMBER = re.compile(r"(?<!\S)\d{1,5}(?:\s+|\Z)")
_PAGE_NUMBER = re.compile(r"\A(page )?[-– ]*\d+[-– ]*((of|/) ?\d+)?\Z", re.IGNORECASE)
_DIGITS = re.compile(r"\d+")
_SENTENCE_END = tuple('.!?:"”。')


def undo_pagination(blocks: Sequence[Block]) -> None:
    _mark_line_numbers(blocks)
    _mark_running_heads(blocks)
    _join_broken_sentences([block for block in blocks if not block.is_furniture])


def _mark_line_numbers(blocks: Sequence[Block]) -> None:
    """They are numbers that count up by one, each at most a line after the last."""
    runs: dict[int, list[tuple[Block, re.Match[str], int]]] = {}  # by the number that would come next
    finished = []
    offset = 0
    for block in blocks:
        for match in _NUMBER.finditer(block.text) if block.kind != "row" else ():
            number, place = int(match[0]), offset + match.start()
            run = runs.pop(number, [])
            if run and place - run[-1][2] > _LONGEST_LINE:
                finished.append(run)
                run = []
            run.append((block, match, place))
            finished.append(runs.get(number + 1, []))
            runs[number + 1] = run
        offset += len(block.text)
    for run in [*finished, *runs.values()]:
        for block, match, _ in run if len(run) >= _FEWEST_LINE_NUMBERS else ():
            block.is_furniture |= match[0] == block.text
            block.edits.append((*match.span(), ""))


def _mark_running_heads(blocks: Sequence[Block]) -> None:
    """They stand at a page's edge, and come again on another page with only their numbers changed."""
    by_wording: dict[str, list[Block]] = defaultdict(list)
    for _, on_page in groupby(blocks, lambda block: block.page):
        page = list(on_page)
        for block in page[:_EDGE_BLOCKS] + page[-_EDGE_BLOCKS:]:
            if len(block.text) <= _LONGEST_HEAD:
                by_wording[" ".join(_DIGITS.sub("", block.text).split())].append(block)
    for alike in by_wording.values():
        if len({block.page for block in alike}) > 1:
            for block in alike:
                block.is_furniture = True
    for block in blocks:
        block.is_furniture |= block.kind != "item" and _PAGE_NUMBER.fullmatch(block.text) is not None


def _join_broken_sentences(blocks: Sequence[Block]) -> None:
    for before, block in pairwise(blocks):
        is_prose = block.kind == "paragraph" and not block.is_listed and before.kind in ("paragraph", "item")
        words = block.text.lstrip("0123456789 ")
        if is_prose and (
            words[:1].islower() or (before.page != block.page and not before.text.endswith(_SENTENCE_END))
        ):
            block.joint = " "
            if before.text.endswith("-") and before.text[-2:-1].isalpha():  # a word was hyphenated
                before.edits.append((len(before.text) - 1, len(before.text), ""))
                block.joint = ""
