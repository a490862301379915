"""The draw on a CPU: `scheme/` itself, behind the same calls as `TritonDrawer`."""

import torch

from dipmark_vllm.scheme import History, Request


class NumpyDrawer:
    def __init__(self, token_ids: torch.Tensor, vocab_size: int) -> None:
        self._token_ids = token_ids
        self._vocab_size = vocab_size
        self._marked: dict[int, tuple[Request, History]] = {}

    def admit(self, slot: int, request: Request | None) -> None:
        if request is None:
            self._marked.pop(slot, None)
        else:
            self._marked[slot] = request, History(request.watermark.window)

    def flush(self) -> None:
        pass

    def draw(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        positions: torch.Tensor,
        input_ids: torch.Tensor,
        draft_depths: torch.Tensor,
    ) -> torch.Tensor:
        drawn = []
        inputs = input_ids.tolist()
        rows = zip(slots.tolist(), positions.tolist(), draft_depths.tolist(), strict=True)
        for row, (slot, position, depth) in enumerate(rows):
            drafts = inputs[row - depth + 1 : row + 1]
            drawn.append(self._next_token(logits[row], slot, position - depth + 1, drafts))
        return torch.tensor(drawn)

    def draft(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        lengths: torch.Tensor,
        drafts: torch.Tensor,
        step: torch.Tensor,
    ) -> torch.Tensor:
        rows = zip(logits, slots.tolist(), lengths.tolist(), drafts[:, : int(step)].tolist(), strict=True)
        return torch.tensor([self._next_token(*row) for row in rows])

    def force(self, logits: torch.Tensor, drawn: torch.Tensor) -> None:
        rows = (drawn >= 0).nonzero()[:, 0]
        logits[rows] = -torch.inf
        logits[rows, drawn[rows]] = 0

    def _next_token(self, logits: torch.Tensor, slot: int, final_length: int, drafts: list[int]) -> int:
        if slot not in self._marked:
            return -1
        texture_key = self._caught_up(slot, final_length).texture_key(drafts)
        if texture_key and min(texture_key) < 0:  # a placeholder draft, which vLLM rejects
            texture_key = None
        request, _ = self._marked[slot]
        in_vocabulary = logits[: self._vocab_size].float().numpy()  # some models have more columns
        return request.next_token(in_vocabulary, final_length - 1 + len(drafts), texture_key)

    def _caught_up(self, slot: int, final_length: int) -> History:
        request, history = self._marked[slot]
        if history.length > max(final_length - request.prompt_length, 0):  # vLLM went back to recompute
            history = History(history.window)
            self._marked[slot] = request, history
        history.extend(self._token_ids[slot, request.prompt_length + history.length : final_length].tolist())
        return history
