"""Both backends behind one face. Triton runs on the GPU where there is one, and else in its interpreter."""

import numpy as np
import torch
from triton.runtime import interpreter

from benchmarks.device import has_gpu
from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
from dipmark_vllm.draw.triton_drawer import Tiles, TritonDrawer
from dipmark_vllm.scheme import Request, Sampling, Watermark

ON_GPU = has_gpu()
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter pays by the operation and not by the element, so it gets large tiles.
TILES = Tiles() if ON_GPU else Tiles(summary=1 << 18, nucleus=1 << 16, particles=8192, one_hot=1 << 18)
BACKENDS = ["numpy", "triton"]


def patch_once_a_launch():
    """Speed only: the interpreter patches `tl` again for every function that a kernel calls."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def fresh_launch(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


if not ON_GPU:
    patch_once_a_launch()


def secret(number):
    return np.random.default_rng(number).bytes(16)


def request(number=0, sampling=None, prompt_length=0, **watermark):
    return Request(Watermark(secret(number), **watermark), sampling or Sampling(), number, prompt_length)


def zipf_logits(rng, vocab, exponent=1.3):
    return (20 - exponent * np.log(rng.permutation(vocab) + 1.0) + rng.normal(0, 0.5, vocab)).astype(
        np.float32
    )


class Rig:
    def __init__(self, backend, vocab, slots, max_length=16, rows_per_request=1, **options):
        self.device = DEVICE if backend == "triton" else "cpu"
        self.token_ids = torch.zeros(slots, max_length, dtype=torch.int32, device=self.device)
        if backend == "triton":
            self.drawer = TritonDrawer(self.token_ids, vocab, rows_per_request, tiles=TILES, **options)
        else:
            self.drawer = NumpyDrawer(self.token_ids, vocab)
        self.lengths = {}

    def admit(self, slot, request, tokens=(1, 2, 3)):
        self.drawer.admit(slot, request)
        self.lengths[slot] = 0
        self.extend(slot, tokens)

    def extend(self, slot, tokens):
        start = self.lengths[slot]
        self.lengths[slot] += len(tokens)
        self.token_ids[slot, start : self.lengths[slot]] = torch.tensor(list(tokens))

    def draw(self, logits, slots=None, drafts=None):
        """One row of `logits` for each slot, and one more for each of its `drafts`."""
        rows = [
            (slot, self.lengths[slot] - 1 + depth, token, depth)
            for slot in (range(len(logits)) if slots is None else slots)
            for depth, token in enumerate([0, *(drafts or {}).get(slot, [])])
        ]
        dtypes = (torch.int64, torch.int64, torch.int32, torch.int32)
        columns = [
            torch.tensor(column, dtype=dtype, device=self.device)
            for column, dtype in zip(zip(*rows, strict=True), dtypes, strict=True)
        ]
        self.drawer.flush()
        with np.errstate(all="ignore"):  # the interpreter computes both sides of every tl.where
            return self.drawer.draw(torch.as_tensor(logits).to(self.device), *columns).cpu().numpy()

    def distributions(self, rows):
        """What the kernels drew from in the last call, as [rows, vocab]."""
        return self.drawer.marked_distribution(rows).double().cpu().numpy()
