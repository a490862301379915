"""What a server's reply gave its client: the visible text, or else the arguments of its tool calls."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.measure.capacity.observation import visible_span
from dipmark_vllm.reading.replies import visible_text


@dataclass(frozen=True)
class Answer:
    text: str
    tool: str | None  # the first that is called, if the text is that of tool calls
    ids: list[int]  # of the whole reply, with its reasoning
    top_logprobs: list[list[float]]  # for each of them

    def span(self, tokenizer: Tokenizer) -> slice | None:
        """The ids that gave the text. A tool's parser may rewrite arguments, which then follow its name."""
        spelled = visible_span(tokenizer, self.ids, self.text)
        if spelled or self.tool is None:
            return spelled
        name = visible_span(tokenizer, self.ids, self.tool)
        return slice(name.start if name else 0, len(self.ids))


def answer_in(choice: dict[str, Any]) -> Answer:
    text, tool = visible_text(choice), None
    calls = [call["function"] for call in (choice.get("message") or {}).get("tool_calls") or ()]
    if calls and not text.strip():
        text, tool = "\n".join(call["arguments"] for call in calls), calls[0]["name"]
    if not text.strip():
        raise DipmarkError(
            "The reply had no visible answer. If reasoning used up its tokens, raise --max-tokens."
        )
    ids, steps = choice.get("token_ids"), (choice.get("logprobs") or {}).get("content")
    if not ids or not steps or len(ids) != len(steps):
        raise DipmarkError("The server did not return token ids and logprobs, as vLLM does.")
    return Answer(text, tool, ids, [[entry["logprob"] for entry in step["top_logprobs"]] for step in steps])
