"""The weights that a language model gives. docs/statistics.md gives the reasons.

A token that had no rival was forced, and carries no mark. One that was drawn against rivals tends to be
greener than they are. So each token's green count is set against its rivals', by how real the choice was.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.positions import Places, Positions
from dipmark_vllm.detect.statistic import Candidates, Floats, Weighted
from dipmark_vllm.detect.texts import Document, Ids
from dipmark_vllm.detect.tokens import Tokens
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models import LanguageModel, Predictions, Prompt

# A token this unlikely is as probably an edit as a draw. It spoils its own position and the next `window`.
_EDIT_LOGPROB = -7.0
_EDIT_LOGPROB_IN_TEXTURE_KEY = -8.0
_EDIT_SOFTNESS = 2.0  # nats
_LEVELS = 24  # weights are whole numbers from −24 to 24, so that their sum has an exact distribution


def statistics(positions: Positions, predictions: Predictions, trust: Floats) -> tuple[Weighted, Weighted]:
    """The model's score, and the same with each scored token's weights scaled by its `trust`."""
    places = positions.places
    tokens, weights = weighted_candidates(positions.ids, places, positions.window, predictions)
    rows, columns = np.nonzero(_whole(weights))  # most are zero, and need no hash
    candidates = Candidates(positions, rows, tokens[rows, columns])
    weights = weights[rows, columns]
    plain = Weighted(candidates, _whole(weights), _LEVELS)
    return plain, Weighted(candidates, _whole(weights * trust[rows]), _LEVELS)


def weighted_candidates(
    ids: Ids, places: Places, window: int, predictions: Predictions
) -> tuple[Ids, Floats]:
    """[places, 1 + rivals]: the token at each place and then its rivals, and their weights from −1 to 1."""
    own_tokens, own_logprobs = ids[places], predictions.logprobs[places].clip(min=-1e4)
    rivals = predictions.rivals[places]
    # The tail counts on distinct candidates, whose keyed values are independent.
    rival_logprobs = np.where(rivals == own_tokens[:, None], -np.inf, predictions.rival_logprobs[places])
    logprobs = np.column_stack([own_logprobs, rival_logprobs]).astype(float)
    chances = np.exp(logprobs - logprobs.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)

    weights = -chances
    weights[:, 0] += 1
    was_a_choice = np.sqrt(weights[:, 0])
    was_drawn = _unedited(own_logprobs, _EDIT_LOGPROB)
    for back in range(1, window + 1):
        was_drawn *= _unedited(predictions.logprobs[places - back], _EDIT_LOGPROB_IN_TEXTURE_KEY)
    return np.column_stack([own_tokens, rivals]), weights * (was_a_choice * was_drawn)[:, None]


def predictions_for(model: LanguageModel, tokens: Tokens) -> tuple[Predictions, dict[int, DipmarkError]]:
    """Predictions for all of `tokens.ids`, and the error of each subject that the model could not read."""
    # Ids that were given may be another key's, and lie beyond this model's vocabulary.
    ids = np.where(tokens.ids < tokens.tokenizer.get_vocab_size(), tokens.ids, np.uint32(0))
    parts = [ids[start:end] for start, end in pairwise(tokens.part_starts.tolist())]
    members = [(row, member) for row, subject in enumerate(tokens.subjects) for member in subject.members]
    answers = model.read(parts, [_prompt_of(member) for _, member in members])

    predicted = []
    failures: dict[int, DipmarkError] = {}
    for (row, _), part, answer in zip(members, parts, answers, strict=True):
        if isinstance(answer, DipmarkError):
            failures[row] = answer
            predicted.append(Predictions.certain(len(part)))
        else:
            predicted.append(answer)
    return Predictions.joined(predicted), failures


def _whole(weights: Floats) -> NDArray[np.int8]:
    return np.rint(weights * _LEVELS).astype(np.int8)


def _prompt_of(member: Document) -> Prompt | None:
    return Prompt(member.prompt) if isinstance(member.prompt, str) else member.prompt


def _unedited(logprobs: NDArray[np.float32], halfway: float) -> Floats:
    """A sigmoid from 0, for a token that no sampler would draw, to 1."""
    return 0.5 + 0.5 * np.tanh((logprobs.astype(float) - halfway) / _EDIT_SOFTNESS / 2)
