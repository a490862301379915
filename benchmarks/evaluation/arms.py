"""The watermarks under test. Each peer marks and scores with its own package's code, at its defaults.

A marker turns the log-probabilities of a few candidate tokens into marked ones, so that no peer
has to hash the whole vocabulary. A detector's statistic is a sum over tokens, so a scorer returns
each token's term, and any prefix or chain of replies can be judged from those.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch import Tensor
from transformers import (
    SynthIDTextWatermarkingConfig,
    WatermarkDetector,
    WatermarkingConfig,
)
from vllm.v1.watermarking import (
    DualKeyGumbelWatermarkDetector,
    DualKeyGumbelWatermarker,
    GumbelWatermarkDetector,
    GumbelWatermarker,
    PhiloxPRF,
)

from dipmark_vllm.adapters.processor import DipmarkLogitsProcessor
from dipmark_vllm.detect.paper import log_kl_bound
from dipmark_vllm.scheme import (
    History,
    Watermark,
    draw,
    keyed_values,
    log_binomial_tail,
    scored_positions,
    texture_keys,
)

VOCABULARY = 49152  # of SmolLM2; the green list depends on it

Floats = NDArray[np.float64]
# (the prompt's last token and the reply so far [rows, n], candidates [rows, k], their log-probabilities)
Marker = Callable[[Tensor, Tensor, Tensor], Tensor]


def secret(key: int | str) -> bytes:
    return hashlib.sha256(f"evaluation key {key}".encode()).digest()[:16]


def on_whole_vocabulary(processor: Callable[[Tensor, Tensor], Tensor]) -> Marker:
    def mark(ids: Tensor, candidates: Tensor, log_p: Tensor) -> Tensor:
        scores = torch.full((len(ids), VOCABULARY), -torch.inf).scatter_(1, candidates, log_p)
        return processor(ids, scores).gather(1, candidates)

    return mark


class Arm:
    """No watermark, and the interface of the others."""

    window = 0
    chance = 0.0  # the mean of a token's term in unmarked text
    key_per_reply = False  # the peers' code takes one key a batch

    def marker(self, key: int) -> Marker:
        return lambda ids, candidates, log_p: log_p

    def scores(self, key: int, ids: list[int]) -> Floats:
        """Each token's term of the statistic, or NaN where the detector skips the token."""
        raise NotImplementedError

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        """The natural logarithm of the p-value of `scored` tokens whose terms sum to `total`."""
        raise NotImplementedError


@dataclass
class Dipmark(Arm):
    options: dict[str, Any] = field(default_factory=dict)
    key_per_reply = True

    def __post_init__(self) -> None:
        watermark = self.watermark(0)
        self.window, self.chance = watermark.window, watermark.trials_per_token * watermark.green_chance

    def watermark(self, key: int) -> Watermark:
        return Watermark(secret(key), **self.options)

    def marker(self, key: int) -> Marker:
        return on_whole_vocabulary(DipmarkLogitsProcessor(self.watermark(key)))

    def green(self, key: int, ids: list[int]) -> Floats:
        """The green outcomes of every token that has a whole texture key, repeated or not."""
        tokens = np.array(ids, np.int64)
        h = keyed_values(secret(key), texture_keys(tokens, self.window), tokens[self.window :])
        return self.watermark(key).green(h).astype(float)

    def scores(self, key: int, ids: list[int]) -> Floats:
        terms, at = np.full(len(ids), np.nan), scored_positions(np.array(ids, np.int64), self.window)
        terms[at] = self.green(key, ids)[at - self.window]
        return terms

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        watermark = self.watermark(0)
        return log_binomial_tail(total, scored * watermark.trials_per_token, watermark.green_chance)


class Paper(Dipmark):
    """The paper's scheme under the paper's test, the Chernoff bound exp(−n·KL)."""

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        return log_kl_bound(total / np.maximum(scored, 1), scored, self.chance)


class Gumbel(Arm):
    window = 4
    chance = 1.0
    detector = GumbelWatermarkDetector

    def marker(self, key: int) -> Marker:
        return self._marker(PhiloxPRF(self.key(key)))

    def _marker(self, prf: PhiloxPRF) -> Marker:
        histories: dict[int, History] = {}

        def mark(ids: Tensor, candidates: Tensor, log_p: Tensor) -> Tensor:
            # As in vLLM's sampler, -1 stands for the prompt, and a repeated context is sampled unmarked.
            padded = torch.nn.functional.pad(ids[:, 1:], (self.window, 0), value=-1)
            for row, tokens in enumerate(padded.tolist()):
                history = histories.setdefault(row, History(self.window))
                history.extend(tokens[history.length :])
            repeated = torch.tensor([history.texture_key() is None for history in histories.values()])
            on_candidates = SimpleNamespace(uniform=lambda contexts, _: prf.uniform(contexts, candidates))
            watermarker = GumbelWatermarker(prf.key, self.window, on_candidates)
            column = watermarker.sample(log_p, padded[:, -self.window :]).token_ids
            return torch.where(repeated[:, None], log_p, _certain(log_p, column))

        return mark

    def scores(self, key: int, ids: list[int]) -> Floats:
        detector, terms = self.detector(self.key(key)), np.full(len(ids), np.nan)
        at = scored_positions(np.array([-1] * self.window + ids), self.window) - self.window
        terms[at] = detector._score_tokens(*detector._prepare_inputs(ids)).numpy()
        return terms

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        return np.log(np.maximum(special.gammaincc(np.maximum(scored, 1), total), 1e-300))

    @staticmethod
    def key(key: int) -> int:
        return int.from_bytes(secret(key)[:8])


class DualKeyGumbel(Gumbel):
    """vLLM's answer on diversity: a coin picks which of two keys draws each token."""

    detector = DualKeyGumbelWatermarkDetector

    def marker(self, key: int) -> Marker:
        both = DualKeyGumbelWatermarker(self.key(key))
        usual, rare = self._marker(both.draft_watermarker.prf), self._marker(both.target_watermarker.prf)
        return lambda *step: ((1 - both.alpha) * usual(*step).exp() + both.alpha * rare(*step).exp()).log()

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        alpha = self.detector(0).alpha
        variance = (1 - alpha) ** 2 + alpha**2
        return super().log_p(total / variance, scored / variance)


@dataclass(frozen=True)
class GreenList(Arm):
    """Each distinct pair of tokens is scored once, or else one loop would pass for a mark."""

    chance: float = 0.25  # the share of the vocabulary that is green
    window = 1

    def marker(self, key: int) -> Marker:
        return on_whole_vocabulary(self.detector(key).processor)

    def scores(self, key: int, ids: list[int]) -> Floats:
        terms, processor = np.full(len(ids), np.nan), self.detector(key).processor
        pairs = {pair: i + 1 for i, pair in reversed(list(enumerate(pairwise(ids))))}
        green = lru_cache(None)(lambda before: processor._get_greenlist_ids(torch.tensor([before])).numpy())
        for (before, token), position in pairs.items():
            terms[position] = token in green(before)
        return terms

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        return special.log_ndtr(-self.detector(0)._compute_z_score(total, np.maximum(scored, 1)))

    @lru_cache(32)  # noqa: B019 (arms live as long as the process)
    def detector(self, key: int) -> WatermarkDetector:
        config = WatermarkingConfig(self.chance, bias=2.0, hashing_key=int.from_bytes(secret(key)[:4]))
        model = SimpleNamespace(vocab_size=VOCABULARY, bos_token_id=-1, is_encoder_decoder=False)
        return WatermarkDetector(model, "cpu", config, ignore_repeated_ngrams=True)


class SynthID(Arm):
    """Transformers' only SynthID detector must be trained, so its g-values get a weighted mean."""

    window = 4
    weights = np.linspace(10, 1, 30)

    def marker(self, key: int) -> Marker:
        processor = self.processor(key)
        compute_keys = processor._compute_keys

        def mark(ids: Tensor, candidates: Tensor, log_p: Tensor) -> Tensor:
            processor._compute_keys = lambda context, _: compute_keys(context, candidates)
            return processor(ids, log_p)

        return mark

    def scores(self, key: int, ids: list[int]) -> Floats:
        terms = np.full(len(ids), np.nan)
        if len(ids) > self.window:
            processor, batch = self.processor(key), torch.tensor([ids])
            weighted = (processor.compute_g_values(batch)[0].numpy() - 0.5) @ self.weights
            is_new = processor.compute_context_repetition_mask(batch)[0].numpy()
            terms[self.window :] = np.where(is_new, weighted, np.nan)
        return terms

    def log_p(self, total: Floats, scored: Floats) -> Floats:
        return special.log_ndtr(-2 * total / np.sqrt(np.maximum(scored, 1) * (self.weights**2).sum()))

    def processor(self, key: int) -> Any:
        keys = np.random.default_rng(key).integers(2**31, size=len(self.weights)).tolist()
        config = SynthIDTextWatermarkingConfig(self.window + 1, keys, sampling_table_seed=key)
        return config.construct_processor(VOCABULARY, "cpu")


class Kuditipudi(Arm):
    """EXP-edit, by Kuditipudi et al.: the Gumbel trick on a fixed key sequence, from a random place in it."""

    length = 256
    key_per_reply = True

    def marker(self, key: int) -> Marker:
        shift = int(np.random.default_rng(key).integers(self.length))

        def mark(ids: Tensor, candidates: Tensor, log_p: Tensor) -> Tensor:
            place = (shift + ids.shape[1] - 1) % self.length
            uniforms = self.uniforms(key, [place], candidates.flatten().numpy()).reshape(candidates.shape)
            return _certain(log_p, (log_p - torch.tensor(np.log(-np.log(uniforms)))).argmax(1))

        return mark

    @staticmethod
    def uniforms(key: int, places: Any, tokens: Any) -> Floats:
        """[places, tokens] of the key sequence."""
        h = keyed_values(secret(key), np.repeat(places, len(tokens))[:, None], np.tile(tokens, len(places)))
        return _uniform(h).reshape(len(places), len(tokens))


class Hu(Arm):
    """The δ-reweight of Hu et al.: one keyed uniform picks the token, in the order of ids."""

    window = 5
    key_per_reply = True

    def marker(self, key: int) -> Marker:
        history = History(self.window)

        def mark(ids: Tensor, candidates: Tensor, log_p: Tensor) -> Tensor:
            history.extend(ids[0, 1 + history.length :].tolist())
            if (context := history.texture_key()) is None:
                return log_p
            column = self.choice(key, context, candidates[0].numpy(), log_p[0].exp().numpy())
            return _certain(log_p, torch.tensor([column]))

        return mark

    @staticmethod
    def choice(key: int, context: Any, candidates: Any, p: Any) -> int:
        """The place among `candidates` of the token that the key picks."""
        order = candidates.argsort()
        return draw(order, p[order].astype(float), _uniform(keyed_values(secret(key), context, [0]))[0])


def _uniform(h: NDArray[np.uint64]) -> Floats:
    return ((h >> np.uint64(12)) + 0.5) / 2**52


def _certain(log_p: Tensor, columns: Tensor) -> Tensor:
    return torch.full_like(log_p, -torch.inf).scatter_(1, columns[:, None], 0)


ARMS: dict[str, Arm] = {
    "unmarked": Arm(),
    "layered": Dipmark(),
    "gumbel": Gumbel(),
    "dual-key": DualKeyGumbel(),
    "paper": Paper({"scheme": "paper"}),
    "synthid": SynthID(),
    "green": GreenList(),
    "kuditipudi": Kuditipudi(),
    "hu": Hu(),
    "layered, 16 layers": Dipmark({"layers": 16}),
    **{f"layered, window {window}": Dipmark({"window": window}) for window in (1, 2, 4)},
    **{f"paper, α {a}": Paper({"scheme": "paper", "window": 1, "alpha": a}) for a in (0.45, 0.5)},
    "green, γ 0.5": GreenList(0.5),
}
