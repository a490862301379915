"""Telling tokenizers apart."""

import hashlib
import json
from collections.abc import Callable

from tokenizers import Tokenizer

Encode = Callable[[str], list[int]]  # a text to its ids, without special tokens

# Frozen with format 1. Libraries write the same normaliser and pre-tokeniser in different ways, so the
# fingerprint takes what they do to these texts. Every character here was in Unicode 6.
_PROBES = (
    "The keeper's lamp isn't lit; THEY'LL wait, won't they? McDonald paid $1234567.89 on 2027-01-02.",
    "def f(x_1):\n\tif x_1 >= 10:\r\n        return {'a': [1, 2]}  # ok\n\n\nhttp://a.b/c?d=e",
    "Zażółć gęślą jaźń. Größe, café, cafe\u0301, \ufb01n, \uff21\u00b2. Привет, мир! 你好，世界。 \U0001f600",
)

# Not frozen. Splitting rules differ most in contractions, case, digits and combining marks.
SAMPLES = {
    "English": "So I'm sure we don't know what they've done, and it's what you'd expect. I CAN'T say.",
    "code": "See getElementById(userName) at /usr/local/bin;\n\nsum = 1234567 + 89 // 2027",
    "Hindi": "So भारत एक विशाल देश है, जिसकी संस्कृति बहुत पुरानी और विविध है।",
    "Thai": "So ประเทศไทยมีวัฒนธรรมที่เก่าแก่และหลากหลาย",
    "Arabic": "So اللغة العربية من أكثر اللغات انتشارا في العالم.",
    "Russian": "So мы долго шли по берегу реки, пока не стемнело.",
    "Chinese": "So 今天的天气很好，我们用Python写了3个程序。これは日本語の文章です。",
}
_OPENING_TOKENS = 2  # loaders disagree on a space before the first word, which costs a text one position


def fingerprint(tokenizer: Tokenizer) -> str:
    """A digest of what decides token ids. Frozen with format 1, and defined in docs/format.md."""
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = tokenizer.get_vocab(with_added_tokens=True)
    parts = [
        sorted(zip(vocabulary.values(), vocabulary, strict=True)),
        model.get("merges", []),
        # Thousandths, because a score's last digits change as it passes through JSON and float32.
        [round(score * 1000) for _, score in model["vocab"]] if model["type"] == "Unigram" else [],
        [tokenizer.encode(probe, add_special_tokens=False).ids for probe in _PROBES],
    ]
    return hashlib.sha256(json.dumps(parts, separators=(",", ":")).encode()).hexdigest()


def encoder(tokenizer: Tokenizer) -> Encode:
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def differences(tokenizer: Tokenizer, encode: Encode) -> list[str]:
    """The names of the samples to which `encode` gives other ids than `tokenizer` does."""
    own = encoder(tokenizer)
    return [name for name, sample in SAMPLES.items() if not _end_alike(own(sample), encode(sample))]


def _end_alike(ours: list[int], theirs: list[int]) -> bool:
    compared = max(max(len(ours), len(theirs)) - _OPENING_TOKENS, 1)
    return ours[-compared:] == theirs[-compared:]
