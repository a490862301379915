"""A model's guess, made without the key, of which sentences a sampler wrote.

A sampler mostly takes tokens that are nearly as likely as the model's favourite, and a person often does not.
A wrong guess costs power, and cannot raise false alarms.
"""

import numpy as np

from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.sentences import Floats, chain
from dipmark_vllm.detect.tokens import Tokens
from dipmark_vllm.models import Predictions

# A token's vote, in nats for a sampler. The figures were fitted to essays that the evaluation leaves out.
_BASE_VOTE = 0.55
_PER_NAT_OF_GAP = -0.37  # between the token's logprob and the favourite's
_WIDEST_GAP = 3.0  # beyond it a token may as well be an edit
_PER_LIKELIEST_MASS = -0.44  # anyone follows a model that is sure
_SENTENCE_VOTE = 1.36
_OPENING = 2  # a sentence's first tokens follow whatever stood before, so they do not vote

_ENTER, _LEAVE = np.array([0.02, 0.1, 0.3]), np.array([0.1, 0.5, 0.9])  # from pasted to woven in
# A hot sampler, or a model that is not the writer, lowers all votes. They are raised until this many tokens
# pass for a sampler's, since fewer would hardly show a mark.
_FEWEST_TOKENS = 110
_RAISES = np.array([0, 0.04, 0.08, 0.12, 0.16, 0.2, 0.3, 0.4, 0.6])

# The texture keys of a sentence's first tokens reach into the sentence before. The more surprising its first
# token is, the likelier it is that the sentence was moved, and that they carry no mark.
_TRUST_AT_A_JOINT = 0.65
_JOINT_NATS = 2.0


class Style:
    def __init__(self, tokens: Tokens, predictions: Predictions) -> None:
        self.log_ratios: list[Floats] = []  # for each text's sentences, of a sampler against a person
        self._chances = np.zeros(len(tokens.ids))  # that each token is a sampler's
        self._sentence_starts = np.zeros(len(tokens.ids), np.intp)  # of each token
        self._gaps = (predictions.rival_logprobs.max(axis=1) - predictions.logprobs).clip(min=0)
        running_votes = np.concatenate([[0], _votes(self._gaps, predictions).cumsum(dtype=float)])
        for row in range(len(tokens.subjects)):
            edges = tokens.sentence_edges(row)
            starts, ends = np.minimum(edges[:-1] + _OPENING, edges[1:]), edges[1:]
            sums = _SENTENCE_VOTE + running_votes[ends] - running_votes[starts]
            log_ratios = sums[:, None] + np.outer(ends - starts, _RAISES)
            chances = _chances(log_ratios)

            is_enough = np.diff(edges) @ chances >= _FEWEST_TOKENS
            least_raise = is_enough.argmax() if is_enough.any() else -1
            self.log_ratios.append(log_ratios[:, least_raise])
            self._chances[edges[0] : edges[-1]] = np.repeat(chances[:, least_raise], np.diff(edges))
            self._sentence_starts[edges[0] : edges[-1]] = np.repeat(edges[:-1], np.diff(edges))

    def trust(self, positions: Positions) -> Floats:
        """For each scored token, the chance that a sampler wrote it after this very texture key."""
        places, window = positions.places, positions.window
        both_sampled = np.minimum(self._chances[places], self._chances[places - window])
        starts = self._sentence_starts[places]
        is_at_a_joint = places - starts <= window  # a moved sentence's first token may gain or lose a space
        unmoved = _TRUST_AT_A_JOINT * np.exp(-self._gaps[starts] / _JOINT_NATS)
        return np.where(is_at_a_joint, both_sampled * unmoved, both_sampled)


def _votes(gaps: Floats, predictions: Predictions) -> Floats:
    likeliest_mass = np.exp(predictions.rival_logprobs).sum(axis=1)
    return _BASE_VOTE + _PER_NAT_OF_GAP * gaps.clip(max=_WIDEST_GAP) + _PER_LIKELIEST_MASS * likeliest_mass


def _chances(log_ratios: Floats) -> Floats:
    """[sentences, raises], averaged over the layouts by how well each one fits."""
    chances, log_likelihoods = chain(np.repeat(log_ratios[..., None], len(_ENTER), axis=-1), _ENTER, _LEAVE)
    weights = np.exp(log_likelihoods - log_likelihoods.max(axis=-1, keepdims=True))
    return (chances * weights).sum(axis=-1) / weights.sum(axis=-1)
