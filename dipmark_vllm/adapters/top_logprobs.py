"""Marking on the client, one request a token, from an API that reveals only its top logprobs."""

import os
import re
from typing import Any, Self

import numpy as np

from dipmark_vllm.adapters.keys import marking_key
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.scheme import Sampling, draw

Prompt = str | list[dict[str, str]]

TOP = 5
_FRAGMENT = re.compile(r"\A\Z|\Abytes:|\ufffd")  # how APIs spell a token that is part of a character
_LONGEST_CHARACTER = 4  # bytes, and so tokens
_NO_TOKEN = 2**32 - TOP  # ids from here up are in no vocabulary


class TopLogprobsMarker:
    """Samples from the model's five likeliest tokens. The secret never leaves this process."""

    def __init__(self, client: Any, model: str, config: KeyConfig, key_id: str | None = None) -> None:
        self._client, self._model = client, model
        key_id, self._tokenizer = marking_key(config, key_id)
        self._watermark = config.keys[key_id].watermark
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._ends = {token.content for token in added if token.special} | {"<|end|>", "<|endoftext|>"}

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | None = None, *, client: Any, model: str, key_id: str | None = None
    ) -> Self:
        """`client` is an `openai.OpenAI`."""
        return cls(client, model, KeyConfig.load(path), key_id)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 200,
        temperature: float = 1.0,
        seed: int | None = None,
        extra_body: dict[str, Any] | None = None,
    ) -> str:
        """Continue a string through the completions API, or answer a list of messages through chat."""
        if not temperature > 0:
            raise DipmarkError("Only sampled text can be marked: temperature must be above 0.")
        rng, text, spent = np.random.default_rng(seed), "", 0
        used: set[tuple[int, ...]] = set()  # not a History, since new text can re-tokenise the old
        while spent < max_tokens:
            top = self._top_logprobs(prompt, text, extra_body)
            if any(_FRAGMENT.search(piece) for piece in top):
                # Half a character cannot be sent back as text, so the server writes this one, unmarked.
                count = min(_LONGEST_CHARACTER, max_tokens - spent)
                fields = {"max_tokens": count, "temperature": temperature, "seed": int(rng.integers(2**31))}
                choice = self._request(prompt, text, extra_body, **fields)
                written = choice.text if isinstance(prompt, str) else choice.message.content
                text, spent = text + (written or "").rstrip("\ufffd"), spent + count
                if choice.finish_reason == "stop":
                    break
                continue
            places, p = Sampling(temperature).distribution(np.array(list(top.values())))
            pieces, ids = list(top), self._encode(text)
            texture_key = tuple(ids[-self._watermark.window :])
            if len(texture_key) == self._watermark.window and texture_key not in used:
                used.add(texture_key)
                # The mark goes on the id that the detector will read, if the piece adds exactly one.
                longer = {place: self._encode(text + pieces[place]) for place in places}
                tokens = [new[-1] if new[:-1] == ids else _NO_TOKEN + place for place, new in longer.items()]
                p = self._watermark.reweight(texture_key, tokens, p)
            piece = pieces[draw(places, p, rng.random())]
            if piece in self._ends:
                break
            text, spent = text + piece, spent + 1
        return text

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def _top_logprobs(self, prompt: Prompt, text: str, extra_body: dict[str, Any] | None) -> dict[str, float]:
        asked = {"logprobs": TOP} if isinstance(prompt, str) else {"logprobs": True, "top_logprobs": TOP}
        # Greedy, or vLLM would list its own draw among the five.
        choice = self._request(prompt, text, extra_body, max_tokens=1, temperature=0, **asked)
        if steps := getattr(choice.logprobs, "top_logprobs", None):
            top = steps[0]
        else:
            steps = getattr(choice.logprobs, "content", None)
            top = {entry.token: entry.logprob for entry in steps[0].top_logprobs} if steps else {}
        if not top and choice.finish_reason == "stop":  # some APIs list nothing at the end of the text
            return {"<|end|>": 0.0}
        if not top:
            raise DipmarkError(
                f"The server returned no top logprobs for {self._model}, so it cannot be marked."
            )
        return {piece: top[piece] for piece in sorted(top, key=top.get, reverse=True)[:TOP]}

    def _request(self, prompt: Prompt, text: str, extra_body: dict[str, Any] | None, **fields: Any) -> Any:
        fields |= {"model": self._model, "extra_body": dict(extra_body or {})}
        if isinstance(prompt, str):
            return self._client.completions.create(prompt=prompt + text, **fields).choices[0]
        if text:
            prompt = [*prompt, {"role": "assistant", "content": text}]
            fields["extra_body"] |= {"continue_final_message": True, "add_generation_prompt": False}
        return self._client.chat.completions.create(messages=prompt, **fields).choices[0]
