"""The splitting rule of a bare tiktoken file, which lists its tokens and does not state the rule.

Tokens are learned within the pieces that the rule cuts. So the right rule leaves every token whole, and a
wrong one cuts some: Llama 3's rule cuts Llama 4's " don't" and most of its Hindi.
"""

from tokenizers import Regex, Tokenizer, pre_tokenizers

from dipmark_vllm.errors import TokenizerError

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_PLAIN_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"

_CL100K = rf"{_PLAIN_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"  # Llama 3's
_O200K = rf"{_CASED_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"  # Llama 4's

_MOST_CUT = 0.001  # the share of tokens that the right rule may cut, as some are added after training


def with_fitting_rule(tokenizer: Tokenizer) -> Tokenizer:
    """A copy of a converted tiktoken file, under the rule that its tokens were learned with."""
    tokens = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size(False))])
    whole_characters = [token for token in tokens if "\ufffd" not in token]
    for rule in (_CL100K, _O200K):
        split = pre_tokenizers.Split(Regex(rule), behavior="isolated")
        cut = sum(len(split.pre_tokenize_str(token)) > 1 for token in whole_characters)
        if cut <= _MOST_CUT * len(whole_characters):
            fitted = Tokenizer.from_str(tokenizer.to_str())
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            fitted.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
            return fitted
    raise TokenizerError(
        "its tiktoken file does not say how text is split, and no known rule fits its tokens; name a "
        "folder that has the model's tokenizer.json, or its own code"
    )
