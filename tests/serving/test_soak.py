"""One server, short of KV cache, under a bounded load of good and bad requests."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import psutil
import pytest

from dipmark_vllm import Detector
from dipmark_vllm.keys.config import KeyConfig
from tests.server import audit_log_of, serving

pytestmark = pytest.mark.slow

REQUESTS = 360
SCARCE = [
    "--block-size",
    32,
    "--max-model-len",
    96,
    "--num-gpu-blocks-override",
    13,
    "--max-num-batched-tokens",
    128,
]
SETTINGS = [
    {},
    {"top_p": 0.9},
    {"top_k": 200, "temperature": 1.2},
    {"min_p": 0.01},
    {"presence_penalty": 0.5},
]
BAD_ARGUMENTS = [{"dipmark_key": key} for key in ("old", "chat", "", 7, 1.5, ["main"])] + [{"dipmark": 0}]


@pytest.fixture(scope="module")
def scarce(tiny, tmp_path_factory):
    model, config = tiny
    caches = tmp_path_factory.mktemp("caches")
    environment = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_LOGGING_LEVEL": "DEBUG",
    }
    environment["VLLM_CACHE_ROOT"] = str(caches)
    with serving(
        config(), model, *SCARCE, "--no-enable-prefix-caching", "--enable-log-requests", **environment
    ) as server:
        yield server, caches


def complete(server, seed, max_tokens=12, prompt_length=24, stream=False, **extra):
    prompt = [2 + (seed + index) % 1000 for index in range(prompt_length)]
    body = {"ignore_eos": True, **extra}
    create = server.client.completions.create
    return create(
        model=server.model, prompt=prompt, max_tokens=max_tokens, seed=seed, stream=stream, extra_body=body
    )


def processes(server):
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


def test_a_preempted_request_yields_what_it_would_have_undisturbed(scarce):
    server, _ = scarce

    def text(seed):
        return complete(server, seed, max_tokens=44).choices[0].text

    with ThreadPoolExecutor(4) as pool:  # four fit, at three blocks each
        undisturbed = list(pool.map(text, range(8)))
    assert server.metric("vllm:num_preemptions_total") == 0
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, range(8))) == undisturbed
    assert server.metric("vllm:num_preemptions_total") > 0


def test_soak(scarce):
    server, _ = scarce
    detector = Detector.from_config(server.config)

    def send(number):
        """The key that the reply must carry, and the reply."""
        rng = np.random.default_rng(number)
        kind, settings = rng.random(), SETTINGS[number % len(SETTINGS)]
        if kind < 0.1:
            with pytest.raises(openai.BadRequestError, match="dipmark"):
                complete(server, number, vllm_xargs=BAD_ARGUMENTS[number % len(BAD_ARGUMENTS)])
            return None
        if kind < 0.2:
            with complete(server, number, max_tokens=60, stream=True, **settings) as stream:
                next(stream)  # and hang up
            return None
        key_id, length, fields = "main", 20, {}
        if kind < 0.4:
            key_id, fields = None, {"watermarking": False, "vllm_xargs": {"dipmark_outcome": "marked"}}
        elif kind < 0.45:
            key_id, fields = None, {"temperature": 0}
        elif kind < 0.47:
            key_id, length, fields = "paper", 48, {"vllm_xargs": {"dipmark_key": "paper"}}
        elif kind < 0.7:
            key_id, fields = (
                "second",
                {"vllm_xargs": {"dipmark_key": "second", "dipmark_outcome": "opted_out"}},
            )
        return key_id, complete(server, number, length, 18, **{**settings, **fields}).choices[0].text

    memory, replies = [], []
    with ThreadPoolExecutor(16) as pool:
        for numbers in (range(120), range(120, REQUESTS)):  # the first part lets allocators settle
            replies += filter(None, pool.map(send, numbers))
            memory.append(sum(process.memory_info().rss for process in processes(server)))

    found = detector.detect_many(text for _, text in replies)
    carried = [each.key_id if each.verdict == "watermarked" else None for each in found]
    assert [reply for reply, key_id in zip(replies, carried, strict=True) if key_id != reply[0]] == []
    assert memory[1] - memory[0] < 20 << 20
    assert httpx.get(f"{server.url}/health").is_success


def test_the_detector_is_off_unless_it_is_asked_for(scarce):
    server, _ = scarce
    assert httpx.post(f"{server.url}/v1/watermark/detect", json={"text": "w5"}).status_code == 404


def test_no_secret_shows_anywhere(scarce):
    server, caches = scarce
    config = KeyConfig.load(server.config)
    complete(server, 0)
    pages = ("server_info", "server_info?config_format=json", "metrics", "v1/watermark", "openapi.json")
    places = [httpx.get(f"{server.url}/{page}", timeout=300).raise_for_status().content for page in pages]
    places += [
        file.read_bytes()
        for file in [server.log, audit_log_of(server.config), *caches.rglob("*")]
        if file.is_file()
    ]
    places += [repr((process.cmdline(), process.environ())).encode() for process in processes(server)]
    places += [repr((config, [key.watermark for key in config.keys.values()])).encode()]

    def leaks(place):
        secrets = [key.watermark.secret for key in config.keys.values()]
        forms = [form for raw in secrets for form in (raw, raw.hex().encode(), repr(raw)[2:-1].encode())]
        return any(form in place for form in forms)

    assert not any(map(leaks, places))
    assert leaks(server.config.read_bytes())  # the control
