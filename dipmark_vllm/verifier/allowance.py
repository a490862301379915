"""How much an analyst may ask. Whoever can ask without limit can scrub or forge the mark."""

import math
import threading
import time
from operator import length_hint

from fastapi import HTTPException

from dipmark_vllm.detect.texts import MEMBER_GAP, Document, Pool
from dipmark_vllm.display import counted
from dipmark_vllm.models import Prompt
from dipmark_vllm.verifier.analysts import Caller

CHARACTERS_A_TEXT = 20_000  # a longer text counts as several, or many questions could ride in one

_HOUR = 3600


class Allowance:
    """One analyst's texts for an hour. What is spent grows back evenly."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self._spent = 0.0
        self._spent_at = time.monotonic()

    def left(self) -> float:
        with self.lock:
            self.spend(0)
            return self.limit - self._spent

    def spend(self, texts: int) -> None:
        """A negative number gives texts back."""
        with self.lock:
            now = time.monotonic()
            regrown = (now - self._spent_at) * self.limit / _HOUR
            still_spent = min(max(self._spent - regrown, 0), self.limit)  # the limit may have been lowered
            self._spent = max(still_spent + texts, 0)
            self._spent_at = now


class Bill:
    """What one request holds of its caller's allowance. A caller without one is never refused.

    It reserves by bytes before any work, and settles once the texts are counted. What it has not settled
    when it closes goes back.
    """

    def __init__(self, allowance: Allowance | None) -> None:
        self._allowance = allowance
        self._reserved = 0

    def reserve(self, size: int) -> None:
        """Hold what `size` bytes may cost, or else all that is left: a large file can hold little text."""
        if allowance := self._allowance:
            with allowance.lock:
                self._require(allowance, 1, wait_for=1)
                self._reserved = min(_texts_in(size), math.floor(allowance.left()))
                allowance.spend(self._reserved)

    def require_more_than(self, texts: int) -> None:
        """Refuse a request before all of it is counted. Only a whole allowance is then sure to do."""
        if allowance := self._allowance:
            self._require(allowance, texts + 1, wait_for=allowance.limit + min(texts, self._reserved))

    def settle(self, texts: int, forfeit_if_refused: bool = False) -> None:
        if allowance := self._allowance:
            with allowance.lock:
                forfeited = min(texts, self._reserved) if forfeit_if_refused else 0
                self._require(allowance, texts, wait_for=texts + forfeited)
                allowance.spend(texts - self._reserved)
                self._reserved = 0

    def forfeit(self, texts: int) -> None:
        """Up to `texts` of the reservation will not go back."""
        self._reserved = max(self._reserved - texts, 0)

    def refund(self, texts: int) -> None:
        if self._allowance:
            self._allowance.spend(-texts)

    def close(self) -> None:
        self.refund(self._reserved)
        self._reserved = 0

    def _require(self, allowance: Allowance, texts: int, wait_for: int) -> None:
        limit = f"your limit of {allowance.limit:,} texts an hour"
        if texts > allowance.limit:
            raise HTTPException(413, f"this counts as at least {texts:,} texts, which is more than {limit}")
        available = allowance.left() + self._reserved
        if texts > available:
            wait = math.ceil((wait_for - available) * _HOUR / allowance.limit)
            when = counted(wait, "second") if wait < 120 else counted(math.ceil(wait / 60), "minute")
            raise HTTPException(
                429, f"you have reached {limit}; try again in {when}", {"Retry-After": str(wait)}
            )


class Ledger:
    """Each analyst's allowance, for as long as the process runs."""

    def __init__(self) -> None:
        self._allowances: dict[str, Allowance] = {}

    def bill_for(self, caller: Caller) -> Bill:
        if caller.texts_per_hour is None:
            return Bill(None)
        allowance = self._allowances.setdefault(caller.name, Allowance(caller.texts_per_hour))
        allowance.limit = caller.texts_per_hour  # the config may have changed it
        return Bill(allowance)


def cost_of(text: object, has_model: bool) -> int:
    """In texts. It counts every character that is scored, or that a model reads."""
    members = text.members if isinstance(text, Pool) else [text]
    gaps = len(MEMBER_GAP) * (len(members) - 1)
    return _texts_in(sum(_characters(member, has_model) for member in members) + gaps)


def _characters(text: object, has_model: bool) -> int:
    if not isinstance(text, Document):
        return length_hint(text)
    characters = len(text) + sum(len(inserted) for _, _, inserted in text.formatting)
    if has_model and text.prompt:
        prompt = text.prompt if isinstance(text.prompt, Prompt) else Prompt(text.prompt)
        characters += len(prompt.user) + len(prompt.system)
    return characters


def _texts_in(characters: int) -> int:
    return max(math.ceil(characters / CHARACTERS_A_TEXT), 1)
