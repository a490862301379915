"""How much choice a request's sampling settings leave, which is all that the mark has to work with."""

from typing import TYPE_CHECKING, NamedTuple

from dipmark_vllm.keys.config import Floor

if TYPE_CHECKING:
    from vllm import SamplingParams


class Obstacle(NamedTuple):
    reason: str
    setting: str  # as the client wrote it


def no_choice(params: "SamplingParams") -> Obstacle | None:
    if params.sampling_type.name == "GREEDY":
        return Obstacle("greedy", "temperature=0")
    if params.top_k == 1:
        return Obstacle("greedy", "top_k=1")
    if params.min_p >= 1:
        return Obstacle("greedy", "min_p=1")
    return None


def raised_settings(params: "SamplingParams", floor: Floor) -> dict[str, float]:
    """The values that would lift the request to the floor. It is empty for one that is there already."""
    if no_choice(params):
        # Each of these means "the likeliest token", to which the coolest sampling is nearest.
        return {"temperature": floor.temperature, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    raised = {}
    if params.temperature < floor.temperature:
        raised["temperature"] = floor.temperature
    if params.top_p < floor.top_p:
        raised["top_p"] = floor.top_p
    if params.min_p > floor.min_p:
        raised["min_p"] = floor.min_p
    return raised
