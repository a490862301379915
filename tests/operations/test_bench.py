import json
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.launch.device import CPU_MODEL
from dipmark_vllm.measure.bench.process import Reply, load_generator
from dipmark_vllm.measure.bench.ratios import Ratio
from dipmark_vllm.measure.bench.results import ARMS, Report, Run, summarise
from dipmark_vllm.measure.bench.sweep import Plan, steps
from dipmark_vllm.scheme import Watermark
from tests.support import SECRET, dipmark, write_config

MARK, STRANGER = Watermark(bytes.fromhex(SECRET)), Watermark(bytes(16))
PLAN = Plan(concurrency=[1, 4], output_tokens=16, rounds=2, waves=2, time_limit=60)


def test_arms_alternate_after_a_warm_up():
    order = [(step.round, step.arm) for step in steps(PLAN, "default-on") if step.concurrency == 4]
    assert order[:3] == [("warm-up", "off"), ("warm-up", "on"), ("warm-up", "mix")]
    assert order[3:] == [(1, "off"), (1, "on"), (1, "mix"), (2, "mix"), (2, "on"), (2, "off")]


@pytest.mark.parametrize("policy", ["always", "required"])
def test_a_policy_without_opt_outs_has_one_arm(policy):
    assert {step.arm for step in steps(PLAN, policy)} == {"on"}
    assert {step.arm for step in steps(replace(PLAN, arms=ARMS), policy)} == {"baseline", "on"}


@pytest.mark.parametrize("rounds", [2, 4, 20])
def test_a_ratios_interval_covers_the_truth_95_times_in_100(rounds):
    def coverage(bias):
        noise = np.random.default_rng(0).lognormal(bias, 0.2, (2000, rounds))
        intervals = [Ratio.of((0.9 * each).tolist()).interval for each in noise]
        return np.mean([low <= 0.9 <= high for low, high in intervals])

    assert 0.935 < coverage(0) < 0.965
    assert coverage(0.5) < 0.85


@pytest.mark.parametrize(
    ("rounds", "too_wide"),
    [
        ([1.0], True),
        ([1.16, 1.71, 0.9, 1.3], True),
        ([0.99, 1.01, 1.0, 1.0], False),
        ([0.45, 0.5, 0.55, 0.5], False),  # rough, and plainly half the speed
    ],
)
def test_a_ratio_says_when_it_means_nothing(rounds, too_wide):
    assert Ratio.of(rounds).too_wide is too_wide


class TestSummary:
    @pytest.fixture
    def run(self, marked_ids):
        def make(arm, number, seconds, mark, **options):
            replies = [
                Reply(None, 0.5, 0.5 + 0.02 * 20, marked_ids(mark, 21, n, **options)) for n in range(2)
            ]
            return Run(2, arm, number, seconds, [arm == "on"] * 2, replies)

        return make

    @pytest.fixture
    def report(self, config_file):
        def make(*runs):
            made = Report("url", "model", "default-on", {})
            summarise(made, list(runs), 2, Detector.from_config(config_file))
            return made

        return make

    def test_pairs_arms_by_round_and_drops_an_unfinished_one(self, run, report):
        offs = [run("off", number, seconds, STRANGER) for number, seconds in enumerate([1, 2, 4, 100])]
        ons = [run("on", number, seconds, MARK) for number, seconds in enumerate([2, 2, 5])]
        made = report(*offs, *ons)
        off, on = made.rows
        assert not made.failures
        assert off.tokens_per_second.rounds == [42, 21, 10.5]
        assert (on.ratio_to_off.low, on.ratio_to_off.median, on.ratio_to_off.high) == (0.5, 0.8, 1)
        assert (on.first_token_ms.p50, on.per_token_ms.p99) == pytest.approx((500, 20))
        assert (on.marked.alone, on.marked.replies, off.unmarked.alone) == (6, 6, 0)

    def test_fails_arms_that_were_not_what_they_claimed(self, run, report):
        off, on = report(run("off", 1, 1, MARK), run("on", 1, 1, STRANGER)).failures
        assert "arm off: the replies that opted out show the mark" in off
        assert "arm on: the marked replies show no mark" in on

    def test_compares_with_the_baseline(self, run, report):
        plain = [run("baseline", number, 1, STRANGER) for number in (1, 2)]
        steady = report(run("on", 1, 1.25, MARK), *plain, run("on", 2, 1.25, MARK))
        baseline, on = steady.rows
        assert (baseline.ratios, on.ratio_to_off, steady.notes) == ({}, None, [])
        assert on.ratio_to_baseline.interval == pytest.approx((0.8, 0.8))
        (note,) = report(run("on", 1, 1, MARK), *plain, run("on", 2, 2, MARK)).notes
        assert "its ratio means nothing" in note

    def test_fails_a_baseline_that_has_our_mark(self, run, report):
        (failure,) = report(run("baseline", 1, 1, MARK), run("on", 1, 1, MARK)).failures
        assert "the baseline's replies show the mark" in failure

    def test_counts_errors(self, run, report):
        on = run("on", 1, 1, MARK)
        on.replies[0] = Reply("Bad Gateway", 0, 0, [])
        made = report(run("off", 1, 1, STRANGER), on)
        assert (made.rows[1].errors, made.rows[1].first_token_ms.p50) == (1, 500)
        assert made.failures == [
            "Concurrency 2, arm on: 1 of 2 requests failed, the first with 'Bad Gateway'."
        ]

    def test_takes_ids_that_the_tokenizer_lacks(self, run, report):
        beyond = range(151_000, 151_936)
        assert not report(run("off", 1, 1, STRANGER), run("on", 1, 1, MARK, tokens=beyond)).failures

    def test_fails_when_nothing_finished(self, run, report):
        assert "No round finished" in report(run("off", 1, 1, STRANGER)).failures[0]


def test_the_generator_is_stopped_at_the_time_limit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = SimpleNamespace(url=f"http://127.0.0.1:{silent.getsockname()[1]}", model="model")
        with pytest.raises(TimeoutError), load_generator("", time_limit=0.2) as send:
            send(client, [{"prompt": "a", "max_tokens": 8}], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["--concurrency=0", "--concurrency=1,x", "--temperature=0", "--top-p=2", "--plot=a.txt"]
)
def test_bad_options_are_refused_before_any_load(option, config_file):
    done = dipmark("bench", "not a url", "--config", config_file, option)
    assert done.returncode == 2
    assert option.split("=")[0] in done.stderr


@pytest.fixture
def baseline():
    """The URL of a server that answers at once, and the requests that it got. benchmarks.serving has vLLM."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer(200 if self.path == "/v1/models" else 404, json.dumps({"data": [{"id": CPU_MODEL}]}))

        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            event = {"choices": [{"text": "a", "token_ids": list(range(body["max_tokens"]))}]}
            self.answer(200, f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        yield f"http://127.0.0.1:{listener.server_port}", bodies
        listener.shutdown()


@pytest.mark.slow
def test_a_sweep_of_the_server(server, baseline, tmp_path):
    baseline_url, baseline_bodies = baseline
    output, plot = tmp_path / "bench.json", tmp_path / "bench.png"
    size = ["--concurrency", 4, "--output-tokens", 20, "--rounds", 1, "--waves", 1, "--temperature", 1.5]
    options = ["--baseline", baseline_url, "--output", output, "--plot", plot]
    done = dipmark("bench", server.url, "--config", server.config, *size, *options)
    assert done.returncode == 0, done.stderr
    rows = {row["arm"]: row for row in json.loads(output.read_text())["rows"]}
    replies = {
        arm: [row[kind]["replies"] if row[kind] else 0 for kind in ("marked", "unmarked")]
        for arm, row in rows.items()
    }
    assert replies == {"baseline": [0, 4], "off": [0, 4], "on": [4, 0], "mix": [2, 2]}
    assert ["watermarking" in body for body in baseline_bodies] == [False] * 8
    assert f"{rows['on']['ratio_to_baseline']['mean']:.3f}" in done.stdout
    assert "too wide" in done.stdout and "means nothing" in done.stderr
    assert rows["mix"]["marked"]["pooled_p_value"] < 1e-4
    assert f"{rows['on']['ratio_to_off']['median']:.3f}" in done.stdout
    assert "[8/8]" in done.stderr
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_baseline_that_runs_the_plugin_is_refused(server):
    done = dipmark("bench", server.url, "--config", server.config, "--baseline", server.url)
    assert (done.returncode, done.stdout) == (2, "")
    assert "runs DiPmark too" in done.stderr


@pytest.mark.slow
def test_a_server_with_another_key_is_not_loaded(server, tmp_path):
    config = write_config(tmp_path / "other.toml", {"main": {"secret": "5" * 32}})
    done = dipmark("bench", server.url, "--config", config)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no key in this config has that fingerprint" in done.stderr
