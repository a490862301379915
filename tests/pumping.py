"""Repetitive inputs that are made from a pattern's own pieces, and a guard against hanging on them."""

import re
import signal
import time
from contextlib import contextmanager
from functools import cache
from itertools import product
from re import _compiler, _parser

GUARD_SECONDS = 3  # of this process's own CPU time, so a busy machine does not count

_SHORT = 3000  # characters
_LONG = (50_000, 400_000)  # a pattern notices the guard only now and then, so the longest comes last
_CHARACTERS = " \n\ra1-<\u00e9\u0301\u0416\u4e2d"
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")


@contextmanager
def hang_guard(seconds=GUARD_SECONDS):
    def stop(*_):
        raise TimeoutError("it hangs")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def hanging_input(pattern, seconds=GUARD_SECONDS):
    """An opening and a repeated piece on which `pattern` hangs, if there are any.

    Every pair is tried on a short input, and the slowest ones again on a long input.
    """
    tried = None

    def cost(pair, length=_SHORT):
        nonlocal tried
        tried = opening, piece = pair
        text = opening + piece * (length // len(piece)) + "\1"
        subject = text if isinstance(pattern.pattern, str) else text.encode("latin-1", "replace")
        with hang_guard(seconds):
            start = time.thread_time()
            pattern.findall(subject)
            return time.thread_time() - start

    try:
        slowest = sorted(_pairs(pattern), key=cost)[-2:]
        for length, pair in product(_LONG, slowest):
            cost(pair, length)
    except TimeoutError:
        return tried
    return None


def _pairs(pattern):
    """Each repeat is pumped with its own body, with what follows it, and with what leads up to it."""
    pairs = set()

    def walk(items, before):
        """Examples of `items`, which come after the text `before`."""
        texts, pumped = [""], []
        for operation, argument in items:
            opening = before + texts[0]
            own = examples(operation, argument, opening)
            if operation.name in _REPEATS:
                pumped.append((opening, len(texts[0])))
                pairs.update(product([opening, ""], [*own, opening, *(opening + each for each in own)]))
            texts = [texts[0] + each for each in own] + [text + own[0] for text in texts[1:8]]
        for opening, start in pumped:
            pairs.update((opening, texts[0][start:end]) for end in range(start, len(texts[0]))[:60])
        pairs.update(product([before], texts))
        return texts

    def examples(operation, argument, before):
        match operation.name:
            case "LITERAL":
                return [chr(argument)]
            case "BRANCH":
                return [text for branch in argument[1] for text in walk(branch, before)]
            case "SUBPATTERN":
                return walk(argument[-1], before)
            case "ATOMIC_GROUP":
                return walk(argument, before)
            case name if name in _REPEATS:
                return [text * max(argument[0], 1) for text in walk(argument[2], before)]
            case "ASSERT" | "ASSERT_NOT":
                walk(argument[1], before)
                return [""]
            case "IN" | "ANY" | "NOT_LITERAL":
                return _members(operation, tuple(argument) if operation.name == "IN" else argument)
        return [""]

    walk(_parser.parse(pattern.pattern, pattern.flags), "")
    return sorted((opening, piece) for opening, piece in pairs if piece)


@cache
def _members(operation, argument):
    """A few characters of a class."""
    one = _compiler.compile(_parser.SubPattern(_parser.State(), [(operation, argument)]), re.UNICODE)
    listed = [value for _, value in argument if value] if operation.name == "IN" else []
    own = [chr(value[0] if isinstance(value, tuple) else value) for value in listed[:3]]
    return list(filter(one.match, dict.fromkeys([*_CHARACTERS, *own])))[:4] or ["a"]
