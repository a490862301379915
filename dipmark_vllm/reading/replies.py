"""The visible text of saved API responses: chat, completions, responses, messages and batch output."""

from typing import Any

from dipmark_vllm.errors import DipmarkError


def unwrapped(value: dict[str, Any]) -> dict[str, Any]:
    """The response inside a line of batch output, or else `value`."""
    response = value.get("response")
    return (
        response["body"] if isinstance(response, dict) and isinstance(response.get("body"), dict) else value
    )


def is_response(value: dict[str, Any]) -> bool:
    return "choices" in value or value.get("object") == "response" or value.get("type") == "message"


def reply_texts(response: dict[str, Any]) -> list[str]:
    """One for each choice, empty where a choice has no text. Reasoning and tool calls are left out."""
    try:
        if "choices" in response:
            return [_text(choice.get("message", choice)) for choice in response["choices"]] or [""]
        return [
            "".join(_text(item) for item in response.get("output", [response]) if item["type"] == "message")
        ]
    except (AttributeError, KeyError, TypeError):
        raise DipmarkError("it is not shaped like an OpenAI response") from None


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("text") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] in ("text", "output_text"))
