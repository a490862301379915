import multiprocessing
import random
import sys
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from benchmarks.texts import CORPORA, corpus
from dipmark_vllm.detect import encoding, tokens
from dipmark_vllm.detect.encoding import Encoder
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from tests.samples import HUMAN, MARKED
from tests.support import MODEL

pytest.importorskip("fastokens")

GPT2 = "openai-community/gpt2"
RULE = r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*[\r\n]+|\s+(?!\S)|\s+"
SCRAPS = [
    *"aZ 09'.,\n\r\t\x00\x04\x1c\x85\xa0²½٣१Ⅷſİßé\u0301\u200d\u2028\u3000\ufffd“’…中あกि😀",
    *"\U000e0041\U00020000",
    *("  ", "'S", "'ll", " the", "<|im_end|>", "<|endoftext|>", "<mask>", "\U0010ffff", "\U0001e4d0"),
]


def with_its_own_rule():
    """As Llama 3 and Qwen have, with a normaliser, and an added token that swallows spaces."""
    tokenizer = load_tokenizer(GPT2)
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(RULE), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True, normalized=False)])
    return tokenizer


def trained(model, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator([HUMAN], trainer(vocab_size=300, special_tokens=["?"], show_progress=False))
    return tokenizer


TOKENIZERS = {
    "SmolLM2": cache(lambda: load_tokenizer(MODEL)),
    "GPT-2": lambda: load_tokenizer(GPT2),
    "own rule": with_its_own_rule,
    "SentencePiece": lambda: trained(models.BPE(unk_token="?"), trainers.BpeTrainer),
    "WordPiece": lambda: trained(models.WordPiece(unk_token="?"), trainers.WordPieceTrainer),
}


@pytest.fixture(autouse=True)
def little_is_bulk(monkeypatch):
    monkeypatch.setattr(encoding, "BULK", 100)


def assert_same_ids(encoder, tokenizer, texts):
    expected = [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    assert [ids.tolist() for ids in encoder.encode(texts)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKENIZERS)
def test_bulk_work_gets_the_tokenizers_own_ids(name):
    tokenizer, rng = TOKENIZERS[name](), random.Random(0)
    encoder = Encoder(tokenizer)
    prose = [corpus(each)[at : at + 2000] for each in CORPORA for at in range(0, 20_000, 2000)]
    assert_same_ids(encoder, tokenizer, prose)
    assert_same_ids(encoder, tokenizer, ["".join(rng.choices(SCRAPS, k=n % 9)) for n in range(5000)])
    if name in ("SmolLM2", "GPT-2"):
        assert encoder.fast is not None


def test_a_character_that_the_two_cut_differently_goes_to_the_tokenizer():
    tokenizer, text = TOKENIZERS["SmolLM2"](), "Add ½ cup to 3 m²."
    encoder = Encoder(tokenizer)
    encoder.encode([HUMAN])
    assert encoder.fast.encode(text).ids != tokenizer.encode(text).ids
    assert_same_ids(encoder, tokenizer, ["café", "plain", text, "naïve"])
    assert encoder.fast is not None


def test_a_fast_tokenizer_that_goes_wrong_is_dropped():
    tokenizer = TOKENIZERS["SmolLM2"]()
    encoder = Encoder(tokenizer)
    encoder.encode([HUMAN])
    encoder.fast.add_tokens([AddedToken("keeper of", normalized=False)])
    assert_same_ids(encoder, tokenizer, ["The keeper of the light. " * 40] * 100)
    assert encoder.fast is None


def test_a_short_text_loads_nothing_and_bulk_work_does_without_fastokens(monkeypatch):
    tokenizer = TOKENIZERS["SmolLM2"]()
    encoder = Encoder(tokenizer)
    assert_same_ids(encoder, tokenizer, ["A short text."])
    assert encoder.fast is None
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert_same_ids(encoder, tokenizer, [HUMAN])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on():
    tokenizer, texts = TOKENIZERS["SmolLM2"](), [HUMAN[:2000]] * 200
    encoder = Encoder(tokenizer)
    encoder.encode(texts)
    child = multiprocessing.get_context("fork").Process(target=encoder.encode, args=[texts])
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "text", [MARKED, f"{MARKED} “中文 😀” {MARKED[::-1]}", f"\ufffd{MARKED}<|im_end|> end"]
)
def test_offsets_from_spellings_are_the_tokenizers_own(detector, monkeypatch, text):
    spelt = detector.detect(text, "tokens")
    monkeypatch.setattr(tokens, "spellings_of", lambda *_: [])
    assert spelt.passages and spelt == detector.detect(text, "tokens")
