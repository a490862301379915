"""The two records that kernels share: one a request slot, and one a logits row."""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from dipmark_vllm.scheme import Request
from dipmark_vllm.scheme.siphash import start_state

# A slot's request, as int64. Settings are data, never constants: a secret would reach Triton's cache.
ADMISSION = tl.constexpr(0)  # 0 while the slot is not marked; otherwise new for every occupant
PROMPT_LENGTH = tl.constexpr(1)
WINDOW = tl.constexpr(2)
LAYERS = tl.constexpr(3)  # 0 for `paper`
TOP_K = tl.constexpr(4)  # 0 for none
TOP_P = tl.constexpr(5)  # this and the next three hold the bits of a float64
MIN_P = tl.constexpr(6)
TEMPERATURE = tl.constexpr(7)
ALPHA = tl.constexpr(8)
SECRET_STATE = tl.constexpr(9)  # SipHash's four start words
NOISE_STATE = tl.constexpr(13)  # likewise
REQUEST_FIELDS = tl.constexpr(17)

# A row's plan, as float64, which holds every field exactly.
PEAK = tl.constexpr(0)  # the highest logit
LEVEL = tl.constexpr(1)  # a token survives above this logit,
LAST_TIE = tl.constexpr(2)  # or on it with an id up to this one
PARTICLE_COUNT = tl.constexpr(3)  # up to EXACT: that many survivors; otherwise PARTICLES
TAIL_MASS = tl.constexpr(4)
HEAD_CHUNKS = tl.constexpr(8)  # up to eight chunk indices
PLAN_FIELDS = tl.constexpr(16)

# A row of over EXACT survivors keeps the EXACT tokens of its heaviest chunks at their own mass. The other
# particles share the rest equally; 768 of them keep about 99% of the green excess, and 256 would keep 96%.
EXACT = tl.constexpr(256)
PARTICLES = tl.constexpr(1024)
MAX_WINDOW = tl.constexpr(8)


def pack_request(request: Request, admission: int, vocab_size: int) -> NDArray[np.int64]:
    watermark, sampling = request.watermark, request.sampling
    layers = watermark.layers if watermark.scheme == "layered" else 0
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    fields = (
        np.array([admission, request.prompt_length, watermark.window, layers, top_k], np.int64),
        np.array([sampling.top_p, sampling.min_p, sampling.temperature, watermark.alpha], np.float64),
        start_state(watermark.secret),
        start_state(request.noise_key),
    )
    return np.concatenate([field.view(np.int64) for field in fields])


@triton.jit
def row_request(requests: tl.tensor, slots: tl.tensor, row: tl.tensor) -> tl.tensor:
    return requests + tl.load(slots + row) * REQUEST_FIELDS


@triton.jit
def real_field(request: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(request + FIELD).to(tl.float64, bitcast=True).to(tl.float32)
