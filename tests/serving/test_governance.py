"""Receipts, the floor, tenants, live keys and the audit log, on one server whose config keeps changing.

The config is mounted as Kubernetes mounts a Secret, and each change is a swap of its link.
"""

import json
import math
import re
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import httpx
import openai
import pytest
import tomlkit
from scipy.stats import binom

from benchmarks.processes import verifier
from dipmark_vllm import Detector
from dipmark_vllm.keys.access import digest_of
from dipmark_vllm.launch.local_server import free_port
from tests.gateways import litellm_recipe, nginx_recipe
from tests.samples import parsed
from tests.server import audit_log_of, serving
from tests.support import program, wait_for
from tests.verifier.running import bearer

pytestmark = pytest.mark.slow

OPERATOR = "the-operators-key"
LENGTH = 20
TURNS = [{"role": "user", "content": "w5 w6"}]
ROUTES = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": LENGTH},
    "/v1/completions": {"prompt": "w5 w6", "max_tokens": LENGTH},
    "/v1/responses": {"input": "w5 w6", "max_output_tokens": LENGTH},
    "/v1/messages": {"messages": TURNS, "max_tokens": LENGTH},
}
UNSTREAMED_ROUTES = {
    "/invocations": ROUTES["/v1/chat/completions"],
    "/v1/chat/completions/batch": {"messages": [TURNS, TURNS], "max_tokens": LENGTH},
}
SCARCE = [
    "--block-size=32",
    "--max-model-len=128",
    "--num-gpu-blocks-override=9",
    "--no-enable-prefix-caching",
]
FLOOR = {"temperature": 0.2}
_swaps = count()


def mount(config, text):
    data = config.with_name(f"..{next(_swaps)}")
    data.mkdir()
    (data / config.name).write_text(text)
    config.with_name("..new").symlink_to(data.name)
    config.with_name("..new").replace(config.with_name("..data"))


@pytest.fixture(scope="module")
def live(tiny):
    """The server, and a config to which tests may only add: it would take any loss for a cut file."""
    model, config = tiny[0], tiny[1]()
    original = config.read_text()
    mount(config, original)
    config.unlink()
    config.symlink_to(f"..data/{config.name}")
    environment = {"VLLM_API_KEY": OPERATOR, "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    environment["DIPMARK_AUDIT_SECRET_FILE"] = f"{config}.audit-secret"
    with serving(config, model, *SCARCE, "--enable-scale-out", **environment) as server:
        yield server, tomlkit.parse(original).unwrap()


@pytest.fixture
def configure(live):
    """Mounts the config with these changes, and returns the server once it has followed.

    Changes to keys and tenants last. Other settings hold for one call.
    """
    server, lasting = live

    def configure(keys=(), tenants=(), **settings):
        for section, changes in (("keys", keys), ("tenants", tenants)):
            for name, fields in dict(changes).items():
                lasting.setdefault(section, {}).setdefault(name, {}).update(fields)
        if (text := tomlkit.dumps({"floor": FLOOR, **lasting, **settings})) != server.config.read_text():
            reloads = server.log.read_text().count("reloaded the key config")
            mount(server.config, text)
            wait_for(lambda: server.log.read_text().count("reloaded the key config") > reloads)
            wait_for(lambda: server.metric("dipmark_keys_pending") == 0)
        return server

    return configure


def post(server, path="/v1/completions", api_key=OPERATOR, headers=(), **fields):
    body = {"model": server.model, "ignore_eos": True, "seed": 0}
    body |= (ROUTES | UNSTREAMED_ROUTES)[path] | fields
    headers = {"Authorization": f"Bearer {api_key}", **dict(headers)}
    return httpx.post(server.url + path, json=body, headers=headers, timeout=300)


def receipt(response):
    return response.status_code, response.headers["X-Dipmark-Outcome"], response.headers.get("X-Dipmark-Key")


def key_found(server, response):
    result = Detector.from_config(server.config).detect(response.json()["choices"][0]["text"])
    return result.key_id if result.verdict == "watermarked" else None


@pytest.mark.parametrize(
    ("path", "stream"),
    [*((path, stream) for path in ROUTES for stream in (False, True))]
    + [(path, False) for path in UNSTREAMED_ROUTES],
)
def test_every_response_has_a_receipt_and_a_refusal_is_a_400(configure, path, stream):
    server = configure(policy="required")
    assert receipt(post(server, path, stream=stream)) == (200, "marked", "main")
    refused = post(server, path, stream=stream, temperature=0)
    assert receipt(refused) == (400, "refused", None)
    assert "temperature=0" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 0.01}, "at least 0.2"),
        ({"use_beam_search": True}, "beam search"),
        ({"use_beam_search": True, "allowed_token_ids": [5, 6, 7]}, "beam search"),
        ({"watermarking": False, "vllm_xargs": {"dipmark_outcome": "marked"}}, "watermarking=false"),
        ({"dipmark_key": "second"}, "vllm_xargs"),
        ({"allowed_token_ids": [5] * 1025}, "1,024 entries at most"),
    ],
)
def test_what_required_refuses(configure, fields, cause):
    server = configure(policy="required")
    refused = post(server, **fields)
    assert receipt(refused) == (400, "refused", None) and cause in refused.text
    assert httpx.get(f"{server.url}/health").is_success


def test_a_reply_cannot_be_stitched_from_short_continuations(configure):
    server = configure(policy="required")
    begun = {"messages": [*TURNS, {"role": "assistant", "content": "w7 w8"}]}
    chat = {"continue_final_message": True, "add_generation_prompt": False}
    for path, fields in (("/v1/chat/completions", begun | chat), ("/v1/messages", begun)):
        assert "too short to mark" in post(server, path, **fields, max_tokens=3).text
        assert receipt(post(server, path, **fields)) == (200, "marked", "main")
        assert receipt(post(server, path, max_tokens=1)) == (200, "unmarkable", None)  # a health check


def test_a_detector_can_use_the_model_under_required(configure, monkeypatch):
    server = configure(policy="required")
    monkeypatch.setenv("VLLM_API_KEY", OPERATOR)
    text = post(server).json()["choices"][0]["text"]
    unmarkable = server.metric("dipmark_requests_total", outcome="unmarkable")
    result = Detector.from_config(server.config, model=server.url).detect(f"{text} {'w3 w4 w9 ' * 50}")
    assert (result.verdict, result.model, result.count_only_keys) == ("watermarked", server.model, ["chat"])
    assert server.metric("dipmark_requests_total", outcome="unmarkable") == unmarkable


def test_requests_below_the_floor_are_told_apart_or_raised(configure):
    server = configure()
    assert receipt(post(server, top_p=0.01)) == (200, "below_floor", "main")
    greedy = post(server, temperature=0)
    assert (receipt(greedy), key_found(server, greedy)) == ((200, "unmarkable", None), None)

    configure(floor={"temperature": 1.0, "raise_requests": True})
    raised = post(server, temperature=0)
    assert (receipt(raised), key_found(server, raised)) == ((200, "marked", "main"), "main")
    assert "temperature=1" in raised.headers["X-Dipmark-Raised"]
    opted_out = post(server, temperature=0, watermarking=False)
    assert opted_out.json()["choices"][0]["text"] == greedy.json()["choices"][0]["text"]


def test_each_tenant_has_its_key_and_its_policy(configure):
    tenants = {
        "acme": {"policy": "required", "api_key_sha256": [digest_of("acme-key")]},
        "bolt": {"api_key_sha256": [digest_of("bolt-key")]},
    }
    server = configure(
        {"second": {"tenant": "acme"}},
        active=["main", "second"],
        tenants=tenants,
        trusted_tenant_header="X-Tenant",
    )
    own = post(server, api_key="acme-key")
    assert (receipt(own), key_found(server, own)) == ((200, "marked", "second"), "second")
    assert post(server, api_key="acme-key", watermarking=False).status_code == 400
    assert receipt(post(server, api_key="bolt-key", watermarking=False)) == (200, "opted_out", None)
    assert post(server, api_key="bolt-key", vllm_xargs={"dipmark_key": "second"}).status_code == 400
    assert post(server, api_key="acme-key", vllm_xargs={"dipmark_key": "main"}).status_code == 400

    claim = {"X-Tenant": "acme"}
    assert receipt(post(server, headers=claim)) == (200, "marked", "second")  # from the gateway
    assert receipt(post(server, api_key="bolt-key", headers=claim)) == (200, "marked", "main")
    for path in ROUTES | UNSTREAMED_ROUTES:
        assert receipt(post(server, path, "a stranger's", claim)) == (401, "refused", None)

    assert server.metric("dipmark_requests_total", outcome="marked", key_id="second", tenant="acme") == 2
    labelled = [line for line in httpx.get(f"{server.url}/metrics").text.splitlines() if "acme" in line]
    assert all(line.startswith("dipmark_requests_") for line in labelled)


def tenant(name, **fields):
    return {name: {"api_key_sha256": [digest_of(f"{name}-key")], **fields}}


def ask(server, method, path, api_key, **body):
    headers = {"Authorization": f"Bearer {api_key}"}
    return httpx.request(method, server.url + path, json=body or None, headers=headers, timeout=300)


def test_a_revoked_tenant_is_refused_through_the_gateway_too(configure):
    server = configure(tenants=tenant("cork"), trusted_tenant_header="X-Tenant")
    ways = [{"api_key": "cork-key"}, {"headers": {"X-Tenant": "cork"}}]
    assert [post(server, **way).status_code for way in ways] == [200, 200]
    configure(tenants={"cork": {"revoked": True}}, trusted_tenant_header="X-Tenant")
    for way in ways:
        refused = post(server, **way)
        assert receipt(refused) == (401, "refused", None) and "revoked" in refused.text


def test_a_config_that_has_lost_its_tenants_or_its_gateway_opens_nothing(configure):
    server = configure(tenants=tenant("dale", policy="required"), trusted_tenant_header="X-Tenant")
    opting_out = {"headers": {"X-Tenant": "dale"}, "watermarking": False}
    assert post(server, **opting_out).status_code == 400

    mount(server.config, server.config.read_text().partition("[tenants.")[0])
    wait_for(lambda: server.metric("dipmark_config_broken") == 1)
    assert post(server, **opting_out).status_code == 401
    assert post(server, api_key="dale-key").status_code == 401

    configure()
    assert post(server, **opting_out).status_code == 401
    assert post(server, api_key="dale-key").status_code == 200


def test_a_revocation_does_not_wait_for_a_key_that_cannot_be_used(configure):
    server = configure(tenants=tenant("elm"))
    document = tomlkit.parse(server.config.read_text()).unwrap()
    document["tenants"]["elm"]["revoked"] = True
    document["keys"]["unusable"] = {"secret": "8" * 32, "tokenizer": "model/config.json"}
    mount(server.config, tomlkit.dumps(document))
    wait_for(lambda: post(server, api_key="elm-key").status_code == 401)
    wait_for(lambda: server.metric("dipmark_config_broken") == 1)
    assert receipt(post(server)) == (200, "marked", "main")
    configure({"unusable": {"secret": "8" * 32, "tokenizer": "model"}}, {"elm": {"revoked": True}})


def test_a_tenants_key_opens_only_the_clients_routes(configure):
    server = configure(tenants=tenant("fern"))
    assert ask(server, "GET", "/v1/models", "fern-key").status_code == 200
    assert ask(server, "GET", "/v1/watermark", "fern-key").json()["tenant"] == "fern"
    aborting = {"request_ids": ["another's"]}
    for path in ("/inference/v1/abort_requests", "/v1/unload_lora_adapter", "/a/route/of/a/newer/vllm"):
        assert ask(server, "POST", path, "fern-key", **aborting).status_code == 403
        assert ask(server, "POST", path, "a stranger's", **aborting).status_code == 401
    assert ask(server, "POST", "/inference/v1/abort_requests", OPERATOR, **aborting).status_code == 200


def probed(name, **fields):
    """A tenant, with a probe and a key of its own, as arguments of `configure`."""
    probe = digest_of(f"{name}-probe")
    table = {"api_key_sha256": [digest_of(f"{name}-key"), probe], "probe_sha256": [probe], **fields}
    key = {"secret": digest_of(name)[:32], "tokenizer": "model", "tenant": name}
    return {"keys": {f"{name}-1": key}, "tenants": {name: table}}


def canary(run, url, *options):
    """Its exit status, and for each tenant and check whether it passed, or None if it was not seen."""
    status, out, err = run("check", url, "--json", "--seed", 1, "--max-tokens", 32, *options)
    assert out, err
    found = {
        (each["tenant"], each["check"]): each["passed"] if each["seen"] else None for each in parsed(out)
    }
    return status, found


def test_the_canary_checks_each_tenant_and_fails_one_that_gets_only_503s(configure, run, tmp_path):
    configure(**probed("wren", policy="required"))
    server = configure(**probed("yew"), active=["main", "wren-1", "yew-1"])
    for name in ("wren", "yew"):
        (tmp_path / name).write_text(f"{name}-probe\n")
    options = "--config", server.config, "--probes", tmp_path
    status, found = canary(run, server.url, *options)
    assert status == 0 and found["wren", "opt-out"] and found["yew", "opt-out"]

    configure(active=["main", "yew-1"])
    status, found = canary(run, server.url, *options)
    assert (status, found["wren", "key"], found["yew", "plain request"]) == (1, False, True)
    assert post(server, api_key="wren-key").status_code == 503
    assert server.metric("dipmark_requests_refused_total", reason="no_key", tenant="wren") == 1

    (tmp_path / "wren").write_text("yew-probe")
    (tmp_path / "yew").write_text("a-lost-key")
    status, found = canary(run, server.url, *options)
    assert (status, found["wren", "access"], found["yew", "access"]) == (1, False, False)


def test_the_nginx_recipe_passes_receipts_and_verdicts_and_hides_the_metrics(configure, tmp_path):
    server = configure(tenants=tenant("kite", policy="required"))
    with (
        verifier(server.config, DIPMARK_API_KEY="analyst") as service,
        nginx_recipe(tmp_path, server.url, service.url) as url,
        httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=tmp_path / "tls.crt")) as http,
    ):
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="kite-key", http_client=http).chat.completions
        asked = {"model": server.model, "messages": TURNS, "max_tokens": LENGTH, "seed": 0}
        stream = chat.create(**asked, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert receipt(stream.response) == (200, "marked", "main")
        with pytest.raises(openai.BadRequestError, match="requires a watermark"):
            chat.create(**asked, extra_body={"watermarking": False})

        for api_key, verdict in (("analyst", "watermarked"), ("kite-key", None)):
            answer = http.post("/verifier/detect", json={"text": text}, headers=bearer(api_key))
            assert answer.json().get("verdict") == verdict
        assert "kite" in httpx.get(f"{server.url}/metrics").text
        for path in (b"/metrics", b"/v1/../metrics", b"/metrics/../v1/models"):
            assert http.get("/", extensions={"target": path}).status_code in (401, 404)


class TestBehindLiteLLM:
    """The recipe's acme is our lark, whose policy is `required`, and its bolt is our moss."""

    KEY = f"sk-{digest_of('LiteLLM')}"

    @pytest.fixture(scope="class")
    @classmethod
    def url(cls, live, tmp_path_factory):
        api_keys = {"ACME_API_KEY": "lark-key", "ACME_PROBE_KEY": "lark-probe", "BOLT_API_KEY": "moss-key"}
        api_keys["LITELLM_MASTER_KEY"] = cls.KEY
        with litellm_recipe(tmp_path_factory.mktemp("litellm"), live[0], api_keys) as url:
            yield url

    @pytest.fixture(autouse=True)
    def served(self, configure):
        lark = probed("lark", policy="required")
        tenants = lark["tenants"] | tenant("moss")
        return configure(lark["keys"], tenants, active=["main", "lark-1"], trusted_tenant_header="X-Tenant")

    def send(self, url, path, model, **fields):
        body = {"model": model, **ROUTES[path], **fields}
        response = httpx.post(url + path, json=body, headers=bearer(self.KEY), timeout=300)
        assert "X-Dipmark-Outcome" not in response.headers
        return response, response.headers.get("llm_provider-x-dipmark-outcome")

    @pytest.mark.parametrize(
        "escape", [{}, {"X-Tenant": "moss"}, {"Authorization": f"Bearer {OPERATOR}", "X-Tenant": "moss"}]
    )
    def test_a_clients_own_headers_do_not_escape_required(self, url, escape):
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key=self.KEY).chat.completions.with_raw_response
        asked = {"model": "acme", "messages": TURNS, "max_tokens": LENGTH}
        reply = chat.create(**asked, extra_body={"extra_headers": escape})
        assert reply.headers["llm_provider-x-dipmark-key"] == "lark-1"
        with pytest.raises(openai.BadRequestError, match="requires a watermark"):
            chat.create(**asked, extra_body={"extra_headers": escape, "watermarking": False})

    @pytest.mark.parametrize(
        ("path", "stream", "receipt_arrives", "id_arrives", "toggle_arrives"),
        [
            ("/v1/chat/completions", False, True, True, True),
            ("/v1/chat/completions", True, True, True, True),
            ("/v1/completions", False, False, True, True),
            ("/v1/completions", True, False, True, True),
            ("/v1/responses", False, True, False, False),
            ("/v1/responses", True, True, False, False),
            ("/v1/messages", False, True, True, True),
            ("/v1/messages", True, False, False, True),
        ],
    )
    def test_what_the_manual_says_gets_through(
        self, url, served, path, stream, receipt_arrives, id_arrives, toggle_arrives
    ):
        def records():
            return [each for each in served.audit_records() if each["tenant"] == "moss"]

        earlier = len(records())
        response, outcome = self.send(url, path, "bolt", stream=stream, watermarking=False)
        (record,) = wait_for(lambda: records()[earlier:])
        assert record["outcome"] == ("opted_out" if toggle_arrives else "marked")
        assert outcome == (record["outcome"] if receipt_arrives else None)
        assert (re.search("[0-9a-f]{16}", record["request_id"])[0] in response.text) == id_arrives

    def test_a_nested_toggle_reaches_the_responses_api(self, url):
        assert self.send(url, "/v1/responses", "bolt", extra_body={"watermarking": False})[1] == "opted_out"

    def test_the_canary_passes_and_says_what_it_could_not_see(self, url, served, run, monkeypatch):
        monkeypatch.setenv("VLLM_API_KEY", self.KEY)
        options = "--config", served.config, "--model", "acme-probe"
        unseen = dict.fromkeys([(None, "key"), (None, "policy"), (None, "tenants")])
        assert canary(run, url, *options) == (0, {**unseen, (None, "opt-in"): True})
        status, found = canary(run, url, *options, "--tenant", "lark")
        assert status == 0 and found["lark", "plain request"] and found["lark", "opt-out"]
        status, found = canary(run, url, *options, "--tenant", "moss")  # a deployment with the wrong API key
        assert status == 1 and found["moss", "plain request"] is False


def test_a_stored_reply_is_its_tenants_alone(configure):
    server = configure(tenants=tenant("gale") | tenant("holt"))
    stored = post(server, "/v1/responses", "gale-key", background=True).json()["id"]
    path = f"/v1/responses/{stored}"
    wait_for(lambda: ask(server, "GET", path, "gale-key").json()["status"] not in ("queued", "in_progress"))
    own = ask(server, "GET", path, "gale-key").json()

    assert ask(server, "GET", path, "holt-key").status_code == 404
    assert ask(server, "POST", f"{path}/cancel", "holt-key").status_code == 404
    assert post(server, "/v1/responses", "holt-key", previous_response_id=stored).status_code == 404
    assert post(server, "/v1/responses", "holt-key", request_id=stored, input="w9").status_code == 200
    assert ask(server, "GET", path, "gale-key").json() == own
    assert post(server, "/v1/responses", "gale-key", previous_response_id=stored).status_code == 200


@pytest.mark.parametrize("settings", [{"seed": 2**64 - 1}, {"max_tokens": 2**31 - 1}])
def test_raw_sampling_parameters_cannot_stop_the_engine(configure, settings):
    server = configure()
    request = {"token_ids": [5, 6], "sampling_params": {"max_tokens": LENGTH, **settings}}
    refused = ask(server, "POST", "/inference/v1/generate", OPERATOR, **request)
    assert receipt(refused) == (400, "refused", None) and min(settings) in refused.text
    assert post(server).status_code == 200


def test_preempted_requests_finish_under_a_key_that_was_retired_meanwhile(configure):
    old_key, new_key = ({"secret": digit * 32, "tokenizer": "model"} for digit in "67")
    server = configure({"leaving": old_key}, active="leaving")
    running = {"model": server.model, "prompt": "w5", "max_tokens": 120, "extra_body": {"ignore_eos": True}}
    streams = [server.client.completions.create(**running, stream=True, seed=seed) for seed in range(10)]
    configure({"leaving": {"retired": True}, "new": new_key}, active="new")
    assert server.metric("vllm:num_requests_running") > 0
    preempted = server.metric("vllm:num_preemptions_total")
    assert "retired" in post(server, vllm_xargs={"dipmark_key": "leaving"}).json()["error"]["message"]

    with ThreadPoolExecutor(len(streams)) as pool:
        texts = list(pool.map(lambda stream: "".join(chunk.choices[0].text for chunk in stream), streams))
    assert server.metric("vllm:num_preemptions_total") > preempted
    assert {stream.response.headers["X-Dipmark-Key"] for stream in streams} == {"leaving"}
    endings = Detector.from_config(server.config).detect_many(" ".join(text.split()[-30:]) for text in texts)
    assert {(each.verdict, each.key_id) for each in endings} == {("watermarked", "leaving")}
    assert key_found(server, post(server)) == "new"


def test_a_broken_config_leaves_the_last_good_one_in_force(configure):
    server = configure(policy="required")
    mount(server.config, "policy = ")
    wait_for(lambda: server.metric("dipmark_config_broken") == 1)
    assert [post(server, watermarking=asked).status_code for asked in (True, False)] == [200, 400]
    configure()
    assert server.metric("dipmark_config_broken") == 0


def test_the_audit_log_has_each_replys_evidence_and_survives_rotation_and_a_full_disk(configure, run):
    server = configure()
    log = audit_log_of(server.config)

    def record_of(response):
        def find():
            records = server.audit_records() if log.exists() else []
            return next((each for each in records if response.json()["id"] in str(each["request_id"])), None)

        return wait_for(find)

    record_of(post(server))
    rotated = log.rename(log.with_suffix(".1"))
    marked, unmarked = post(server, return_token_ids=True), post(server, watermarking=False)
    ids = marked.json()["choices"][0]["token_ids"]
    found = Detector.from_config(server.config, key_ids=["main"]).detect(ids)
    by_count = math.log10(binom.sf(found.green - 1, found.trials, 0.5))
    expected = {"outcome": "marked", "key_id": "main", "tokens": LENGTH, "detected": True}
    assert record_of(marked).items() >= {**expected, "log10_p": round(by_count, 2)}.items()
    assert record_of(unmarked).items() >= {"outcome": "opted_out", "log10_p": None}.items()
    assert "log10" not in marked.text + str(marked.headers) and "w5" not in log.read_text()
    days = parsed(run("audit", "--json", log, rotated)[1])
    assert sum(sum(day["outcomes"].values()) for day in days) == len(rotated.read_text().splitlines()) + 2

    log.unlink()
    log.symlink_to("/dev/full")
    assert post(server).status_code == 200
    wait_for(lambda: server.metric("dipmark_audit_lost_total") == 1)
    log.unlink()
    assert record_of(post(server))


def new_records(server, send):
    """What `send` returned, and every line that it added to the audit log."""

    def lines_up_to_now():
        marker = post(server, max_tokens=1).json()["id"]
        wait_for(lambda: marker in audit_log_of(server.config).read_text())
        return server.audit_records()

    before = len(lines_up_to_now())
    return send(), lines_up_to_now()[before:-1]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_tokens": "many"}, "error"),
        ({"model": "another"}, "error"),
        ({"prompt": "w5 " * 200, "stream": True}, "error"),
        ({"prompt": ["w5", "w6"], "temperature": 0}, "greedy"),
        ({"use_beam_search": True, "n": 2}, "beam_search"),
    ],
)
def test_every_refusal_has_one_line_with_its_receipts_reason(configure, fields, reason):
    server = configure(policy="required")
    refused, records = new_records(server, lambda: post(server, **fields))
    assert refused.headers["X-Dipmark-Reason"] == reason
    assert [(each["outcome"], each["reason"]) for each in records] == [("refused", reason)]


def test_a_beam_search_has_a_line_for_each_reply_and_none_for_its_steps(configure):
    server = configure()
    counted = server.metric("dipmark_requests_total", outcome="unmarkable")
    _, records = new_records(server, lambda: post(server, use_beam_search=True, n=2, max_tokens=5))
    assert [(each["choice"], each["reason"], each["tokens"]) for each in records] == [
        (0, "beam_search", 5),
        (1, "beam_search", 5),
    ]
    assert server.metric("dipmark_requests_total", outcome="unmarkable") == counted + 1 + 2  # two markers


def test_only_a_probes_api_key_makes_a_probe(configure):
    digests = [digest_of("iris-key"), digest_of("iris-probe")]
    iris = {"policy": "required", "api_key_sha256": digests, "probe_sha256": digests[1:]}
    server = configure(tenants={"iris": iris})
    claim = {"traffic": "probe", "dipmark_outcome": "detector"}

    def send():
        post(server, api_key="iris-probe")
        post(server, api_key="iris-probe", watermarking=False)
        post(
            server,
            api_key="iris-key",
            request_id="detect-1",
            max_tokens=1,
            prompt_logprobs=1,
            vllm_xargs=claim,
        )

    assert [(each["tenant"], each["traffic"], each["outcome"]) for each in new_records(server, send)[1]] == [
        ("iris", "probe", "marked"),
        ("iris", "probe", "refused"),
        ("iris", "client", "scoring"),
    ]
    assert server.metric("dipmark_requests_total", tenant="iris", traffic="probe") == 2


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"stream": True, "seed": 101}, "marked"),
        ({"watermarking": False, "seed": 102}, "opted_out"),
        ({"temperature": 0, "prompt": "w41 w42", "repetition_penalty": 2}, "unmarkable"),
    ],
)
def test_a_reply_leads_to_its_request(configure, run, tmp_path, fields, outcome):
    server = configure()
    response, _ = new_records(server, lambda: post(server, max_tokens=60, **fields))
    (tmp_path / "reply").write_bytes(response.content)
    options = ["--config", server.config, "--find", tmp_path / "reply", "--json"]
    (match,) = parsed(run("audit", audit_log_of(server.config), *options)[1])[0]["matches"]
    assert (match["outcome"], match["share"]) == (outcome, 1)
    assert match["request_id"].removesuffix("-0") in response.text


def test_every_query_of_the_dashboard_has_data_in_prometheus(configure, tmp_path):
    server = configure()
    target = {"job_name": "vllm", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), "--config.file=prometheus.yml", f"--web.listen-address={address}"]
    dashboard = json.loads((Path(__file__).parents[2] / "server" / "dashboard.json").read_text())
    variables = {"$job": ".*", "$tenant": ".*", "$__range": "1m", "$__rate_interval": "1m"}

    def has_data(query):
        for name, value in variables.items():
            query = query.replace(name, value)
        with suppress(httpx.TransportError):
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            assert answer.status_code in (200, 503), answer.text
            return answer.is_success and any(
                each["value"][1] != "NaN" for each in answer.json()["data"]["result"]
            )

    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=tmp_path) as prometheus:
        try:
            wait_for(lambda: post(server) and all(map(has_data, queries)))
            assert not has_data(queries[0].replace("dipmark_requests", "dipmark_request"))  # the control
        finally:
            prometheus.terminate()
