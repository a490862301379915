"""The logits processor proper: it truncates, reweights and draws, and leaves vLLM one token to choose."""

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
from dipmark_vllm.draw.triton_drawer import TritonDrawer
from dipmark_vllm.plugin.policy import Outcome, key_id_of, outcome_of
from dipmark_vllm.plugin.served import ServedKeys
from dipmark_vllm.scheme import Request, Sampling


class Marker(LogitsProcessor):
    """`entropy` seeds the requests that bring no seed. Ranks that must draw alike pass the same."""

    def __init__(
        self,
        served: ServedKeys,
        states: LogitsProcRequestState,
        entropy: tuple[int, ...] = (0,),
        rows_per_request: int = 1,
    ) -> None:
        self._served, self._states = served, states
        self._seeds = np.random.default_rng([number % 2**64 for number in entropy])
        self.is_marked = np.zeros(states.max_num_reqs, bool)  # on the host, so skipping work needs no sync
        if states.device.type == "cpu":
            self.drawer: NumpyDrawer | TritonDrawer = NumpyDrawer(states.all_token_ids.gpu)
        else:
            self.drawer = TritonDrawer(
                states.all_token_ids.gpu, states.vocab_size, rows_per_request, self._host_memory
            )

    def marks(self, params: SamplingParams) -> bool:
        return outcome_of(params, self._served) == Outcome.MARKED

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        params, request = sampling_params, None
        if self.marks(params):
            request = Request(
                self._served.keys[key_id_of(params, self._served)].watermark,
                Sampling(params.temperature, params.min_p, params.top_k, params.top_p),
                int(self._seeds.integers(2**63)) if params.seed is None else params.seed,
                int(self._states.prompt_len.np[req_idx]),
            )
        self.drawer.admit(req_idx, request)
        self.is_marked[req_idx] = request is not None
        return request is not None

    def apply_staged_writes(self) -> None:
        self.drawer.flush()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if self.is_marked[ctx.idx_mapping_np].any():
            layout = ctx.expanded_idx_mapping, ctx.pos, ctx.input_ids, ctx.expanded_local_pos
            self.drawer.force(logits, self.drawer.draw(logits, *layout))
        return logits

    def _host_memory(self, shape: tuple[int, int]) -> torch.Tensor:
        # Kept, because the device's view does not own the memory.
        self._pinned = StagedWriteTensor(shape, torch.int32, self._states.device, uva_instead_of_gpu=True)
        return self._pinned.gpu
