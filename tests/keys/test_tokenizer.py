import json
import shutil
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from dipmark_vllm.errors import TokenizerError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.tokenizers import loading as module
from dipmark_vllm.keys.tokenizers.fingerprint import fingerprint
from dipmark_vllm.keys.tokenizers.loading import key_tokenizers, load_tokenizer
from tests.support import MODEL, write_config

# Frozen with format 1: configs in use hold these.
PINNED = {
    MODEL: "c584b4bc7b197a41bda3a5b4ad54ab9b6049c4d1c0823d684659a3e0a5cf4ca9",
    "openai-community/gpt2": "fd9e72561d20f144cfffd1ba447a6f1972a83a8f9b83f4efb88844463e3de1c8",
    "FacebookAI/xlm-roberta-base": "a9f3e2cfa40640f862c4b82f8a8c156a1bd4abce13c84a7d4951f706ccdcbffe",
}
TEKKEN = "358704b19b3a70004a381ff38fb43268a70ff37a68c3cc665f2f44bb926cc36c"


def small(
    vocabulary=("T", "h", "e", "k", "p", "he", "Th", "ep"), merges=(("h", "e"), ("T", "h"), ("e", "p"))
):
    return Tokenizer(models.BPE({token: id_ for id_, token in enumerate(vocabulary)}, list(merges)))


@pytest.mark.slow
@pytest.mark.parametrize("name", PINNED)
def test_the_fingerprint_is_pinned_and_survives_saving(name, tmp_path):
    from transformers import AutoTokenizer

    original = load_tokenizer(name)
    original.save(str(tmp_path / "saved.json"))
    AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "transformers")
    copies = [original, load_tokenizer("saved.json", tmp_path), load_tokenizer("transformers", tmp_path)]
    assert [fingerprint(copy) for copy in copies] == [PINNED[name]] * 3


@pytest.mark.slow
def test_tekken_converts_to_the_same_ids(tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    file = shutil.copy(str(files("mistral_common") / "data" / "tekken_240911.json"), tmp_path / "tekken.json")
    converted, text = load_tokenizer(str(tmp_path)), "Zażółć gęślą jaźń: 12345 don't\n\n  你好!"
    assert converted.encode(text, add_special_tokens=False).ids == Tekkenizer.from_file(file).encode(
        text, False, False
    )
    assert fingerprint(converted) == TEKKEN


def test_whatever_decides_ids_changes_the_fingerprint():
    lower, split, added = small(), small(), small()
    lower.normalizer = normalizers.Lowercase()
    split.pre_tokenizer = pre_tokenizers.Split("h", "isolated")
    added.add_tokens(["<new>"])
    swapped = small(["h", "T", "e", "k", "p", "he", "Th", "ep"])
    reordered = small(merges=[("h", "e"), ("e", "p"), ("T", "h")])
    assert len({fingerprint(each) for each in (small(), lower, split, added, swapped, reordered)}) == 6


def test_a_match_is_remembered_for_that_file_and_fingerprint_only(tmp_path, monkeypatch):
    def load(recorded):
        key = {"tokenizer": "t.json", "tokenizer_fingerprint": recorded}
        return key_tokenizers(KeyConfig.load(write_config(tmp_path / "c.toml", {"main": key})))

    small().save(str(tmp_path / "t.json"))
    right, computed = fingerprint(small()), []
    monkeypatch.setattr(module, "fingerprint", lambda each: computed.append(each) or fingerprint(each))
    load(right)
    load(right)
    assert len(computed) == 1
    with pytest.raises(TokenizerError):
        load("0" * 64)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "t.json"))  # where nothing can be written
    assert load(right)["main"].get_vocab_size() == 8


def test_a_broken_tokenizer_names_its_file(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"model": 1}))
    with pytest.raises(TokenizerError, match=r"t\.json"):
        load_tokenizer("t.json", tmp_path)
