import pytest

from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.adapters.top_logprobs import TopLogprobsMarker
from tests.support import write_config

OFF = {"watermarking": False}
STORY = "Write a short story about a lighthouse keeper who finds something strange."


@pytest.fixture
def own_config(tmp_path):
    """Not the server's key, so only the client can have made the mark."""
    return write_config(tmp_path / "client.toml", {"client": {"secret": "5a" * 16}})


@pytest.fixture
def marker(server, own_config):
    return TopLogprobsMarker.from_config(own_config, client=server.client, model=server.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "prompt", ["One night the old keeper", [{"role": "user", "content": STORY}]], ids=["text", "chat"]
)
def test_text_is_marked_by_the_client_alone(server, marker, own_config, prompt):
    text = marker.generate(prompt, max_tokens=40, temperature=1.5, seed=0, extra_body=OFF)
    assert Detector.from_config(own_config).detect(text).verdict == "watermarked"
    assert Detector.from_config(server.config).detect(text).p_value > 1e-3


@pytest.mark.slow
def test_a_reply_ends_where_the_model_ends_it(marker):
    text = marker.generate([{"role": "user", "content": "Say only: yes"}], 60, 0.05, seed=0, extra_body=OFF)
    assert 0 < len(text) < 100 and "<|" not in text


@pytest.mark.slow
def test_characters_of_several_tokens_come_out_whole(marker):
    text = marker.generate("🦀🦀🦀🦀🦀🦀🦀🦀", max_tokens=8, temperature=0.05, seed=0, extra_body=OFF)
    assert set(text) == {"🦀"}


def test_bad_arguments_are_refused_before_any_request(tmp_path, own_config):
    with pytest.raises(DipmarkError, match="temperature"):
        TopLogprobsMarker.from_config(own_config, client=None, model="m").generate("Hi", temperature=0)
    two = write_config(tmp_path / "two.toml", {"a": {}, "b": {"tokenizer": "other"}}, active=["a", "b"])
    with pytest.raises(DipmarkError, match="key_id"):
        TopLogprobsMarker.from_config(two, client=None, model="m")
