"""Which positions each backend marks."""

import numpy as np
import pytest
import torch

from dipmark_vllm.draw import triton_drawer as drawer
from dipmark_vllm.scheme import History
from tests.draw.rig import BACKENDS, Rig, request

VOCAB = 200
FLAT = np.zeros((8, VOCAB), np.float32)


def expected(each, tokens, texture_key):
    """The token that tells a marked position from an unmarked one."""
    marked, unmarked = (each.next_token(FLAT[0], len(tokens) - 1, key) for key in (tokens[-3:], None))
    assert marked != unmarked
    return marked if texture_key else unmarked


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("gap", [2, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_second_visit_is_unmarked_in_its_own_request_only(backend, gap):
    each, loop, between = request(1), [7, 8, 9], range(1000, 1000 + gap)
    rig = Rig(backend, VOCAB, 2, max_length=gap + 8)
    rig.admit(0, each, loop)
    assert rig.draw(FLAT[:1])[0] == expected(each, loop, texture_key=True)

    rig.extend(0, [*between, *loop])
    rig.admit(1, each, [4, 5, 6, 1, 2, *loop])
    first, second = rig.draw(FLAT[:2])
    assert first == expected(each, [*loop, *between, *loop], texture_key=False)
    assert second == expected(each, [4, 5, 6, 1, 2, *loop], texture_key=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_recycled_slot_forgets_and_the_prompt_never_counts(backend):
    rig = Rig(backend, VOCAB, 1)
    rig.admit(0, request(1), [7, 8, 9, 1, 2])
    rig.draw(FLAT[:1])
    each, tokens = request(1, prompt_length=4), [7, 8, 9, 1, 3, 3, 7, 8, 9]
    rig.admit(0, each, tokens)
    assert rig.draw(FLAT[:1])[0] == expected(each, tokens, texture_key=True)
    for length in (2, 6):  # an unfinished prefill, and a reply shorter than the window
        rig.lengths[0] = length
        assert rig.draw(FLAT[:1])[0] == each.next_token(FLAT[0], length - 1, None)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_drafts_count_within_a_step_and_leave_no_trace(backend):
    rng, each = np.random.default_rng(0), request(2, prompt_length=2, window=2)
    rig, tokens = Rig(backend, VOCAB, 2, max_length=64, rows_per_request=4), [5, 5]
    rig.admit(0, None)
    rig.admit(1, each, tokens)
    marked = []
    for _ in range(8):
        drafts = rng.integers(-1 if rng.random() < 0.3 else 0, 3, 3).tolist()
        drawn = rig.draw(FLAT[:6], [1, 0], {1: drafts, 0: [1]})
        history = History(2)
        history.extend(tokens[2:])
        for depth in range(4):
            if -1 not in drafts[:depth]:
                texture_key = history.texture_key(drafts[:depth])
                marked.append(texture_key is not None)
                assert drawn[depth] == each.next_token(FLAT[0], len(tokens) - 1 + depth, texture_key)
        assert drawn[4:].tolist() == [-1, -1]
        final = rng.integers(0, 3, rng.integers(1, 3)).tolist()
        tokens += final
        rig.extend(1, final)
    assert 4 < sum(marked) < len(marked) - 4


@pytest.mark.gpu
@pytest.mark.parametrize("in_host_memory", [False, True])
def test_long_random_replies_in_a_full_batch(in_host_memory, monkeypatch):
    monkeypatch.setattr(drawer, "MAX_DEVICE_HISTORY_BYTES", 0 if in_host_memory else 1 << 40)
    rng, slots, length = np.random.default_rng(0), 64, 32_768
    rig = Rig(
        "triton",
        VOCAB,
        slots,
        length,
        host_memory=lambda shape: torch.zeros(shape, dtype=torch.int32).pin_memory(),
    )
    replies, histories = rng.integers(0, 32, (slots, length)).tolist(), [History(3) for _ in range(slots)]
    for slot in range(slots):
        rig.admit(slot, request(slot), [])
    for end in (5000, 5001, 5002, 32_000, *range(32_760, length)):
        for slot, history in enumerate(histories):
            rig.extend(slot, replies[slot][history.length : end])
            history.extend(replies[slot][history.length : end])
        rig.draw(np.zeros((slots, VOCAB), np.float32))
        marked = (rig.drawer.scratch.texture_keys[:, 0] >= 0).tolist()
        assert marked == [history.texture_key() is not None for history in histories]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_keyed_draft_is_the_token_that_verification_draws(backend):
    """The second request's drafts return to an earlier texture key, and the third row pads the batch."""
    logits = torch.tensor(np.random.default_rng(0).normal(0, 1, (3, VOCAB)).astype(np.float32))
    drafts = {0: [4, 5], 1: [8, 9]}
    rig = Rig(backend, VOCAB, 3, rows_per_request=3)
    rig.admit(0, request(1), [1, 2, 3])
    rig.admit(1, request(2), [7, 8, 9, 7])
    rig.drawer.flush()
    columns = logits, [0, 1, -1], [3, 4, 0], [*drafts.values(), [0, 0]]

    def draft(step):
        with np.errstate(all="ignore"):
            tensors = [torch.as_tensor(each, device=rig.device) for each in (*columns, step)]
            return rig.drawer.draft(*tensors).tolist()

    drafted = np.array([draft(step) for step in range(3)]).T
    verified = rig.draw(logits[[0, 0, 0, 1, 1, 1]], [0, 1], drafts)
    assert drafted[:2].flatten().tolist() == verified.tolist()
    assert (drafted[2] == -1).all()
