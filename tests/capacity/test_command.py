import json
import re

import numpy as np
import pytest

from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.measure.capacity.alterations import ALTERATIONS
from dipmark_vllm.measure.capacity.run import Cell, Run
from tests.capacity.test_estimates import replies
from tests.samples import HUMAN, MARKED
from tests.support import DATA, MODEL, dipmark, write_config

pytestmark = pytest.mark.slow


def save_run(path, median, group):
    cells = [Cell(group=group, temperature=1, replies=replies(np.random.default_rng(0), 100, median))]
    run = Run(model="m", scheme="layered", threshold=1e-4, top_p=1, top_k=0, max_tokens=300, cells=cells)
    path.write_text(run.model_dump_json())
    return path


def test_a_real_server_is_measured_by_group_and_a_refused_prompt_harms_no_other(server, tmp_path):
    subjects = ("a fox", "a ship", "a clock", "a storm", "a baker")
    prompts = [{"prompt": f"Write a story about {subject}.", "group": "stories"} for subject in subjects]
    prompts += [{"prompt": "Zähle bis drei.", "language": "de"}, {"prompt": "word " * 20_000}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    done = dipmark(
        *("capacity", server.url, "--config", server.config, "--prompts", "prompts.jsonl"),
        *("-t", 1.2, "--top-k", 40, "--max-tokens", 40, "--output", "run.json", "--plot", "run.svg"),
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "stories at temperature 1.2 (5 replies)" in done.stdout and "Left out 1 " in done.stdout
    run = Run.load(tmp_path / "run.json")
    figures = run.cell("stories", 1.2).figures
    assert [cell.group for cell in run.cells] == ["de", "stories"]
    assert 0.8 < figures["entropy_per_token"].value < figures["entropy_per_word"].value
    assert figures["tokens_for_50"].value <= 40
    assert figures["detected_after_lost_markdown_with_model"].value >= 0.6
    assert "stories" in (tmp_path / "run.svg").read_text()


def test_real_requests_are_sent_and_the_run_says_what_it_was_made_with(server, tmp_path):
    note = {"type": "string", "enum": ["a red fox", "a sly fox"]}
    schema = {
        "type": "object",
        "properties": {"note": note},
        "required": ["note"],
        "additionalProperties": False,
    }
    chat = {"messages": [{"role": "system", "content": "Be vivid."}, {"role": "user", "content": "A fox?"}]}
    tool = {"type": "function", "function": {"name": "save", "parameters": schema, "strict": True}}
    requests = [
        {
            **chat,
            "group": "chat",
            "model": "another",
            "stream": True,
            "temperature": 0,
            "watermarking": False,
        },
        {**chat, "tools": [tool], "tool_choice": {"type": "function", "function": {"name": "save"}}},
        {"group": "yes", "body": {**chat, "structured_outputs": {"choice": ["Yes"]}}},
    ]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    (tmp_path / "human.txt").write_text(f"{HUMAN}\n\n" * 20)
    done = dipmark(
        *("capacity", server.url, "--config", server.config, "--prompts", "requests.jsonl", "--no-model"),
        *("--human", "human.txt", "-t", 0.4, "--top-k", 2, "--max-tokens", 64, "--output", "run.json"),
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    run = Run.load(tmp_path / "run.json")
    replies = {cell.group: cell.replies[0] for cell in run.cells}
    assert list(replies) == ["all, tool calls", "chat", "yes"], run.left_out
    assert replies["all, tool calls"].words == 4
    assert replies["yes"].words == 1 and replies["yes"].detected_after == dict.fromkeys(ALTERATIONS, False)
    fingerprint = KeyConfig.load(server.config).keys["main"].fingerprint
    stated = [
        MODEL,
        fingerprint,
        f"{run.conditions.started_at:%Y-%m-%d}",
        "model, stream, temperature, water",
    ]
    assert all(words in done.stdout for words in [*stated, *ALTERATIONS.values()]), done.stdout


def test_a_run_that_would_mislead_is_refused(server, tmp_path, run):
    (tmp_path / "marked.txt").write_text(f"{MARKED}\n\n" * 20)
    status, _, err = run(
        "capacity", server.url, "--config", server.config, "--human", tmp_path / "marked.txt"
    )
    assert status == 2 and "carries a watermark" in err
    raising = write_config(tmp_path / "raising.toml", floor={"raise_requests": True})
    status, _, err = run("capacity", server.url, "--config", raising, "-t", 0.1)
    assert status == 2 and "raises requests" in err


def test_a_run_of_an_earlier_release_is_compared_with_one_that_has_edits(tmp_path, run):
    earlier = DATA / "capacity_run_without_edits.json"
    later = json.loads(earlier.read_text())
    for number, reply in enumerate(later["cells"][0]["replies"]):
        reply["detected_after"] = {"excerpt": number < 3}
    (tmp_path / "later.json").write_text(json.dumps(later))
    status, out, _ = run("capacity", tmp_path / "later.json", "--compare", earlier)
    assert status == 0 and re.search(r"excerpt of half +50% \(", out)
    status, out, _ = run("capacity", earlier, "--compare", tmp_path / "later.json")
    assert status == 0 and "Whole replies detected" in out


def test_another_key_is_refused(server, tmp_path):
    config = write_config(tmp_path / "other.toml", {"other": {"secret": "5a" * 16}})
    done = dipmark("capacity", server.url, "--config", config)
    assert done.returncode == 2 and "fingerprint" in done.stderr


def test_saved_runs_are_compared_and_their_labels_stay_text(tmp_path):
    group = "[red]$\\x$\x1b[2J"
    before, after = save_run(tmp_path / "a.json", 40, group), save_run(tmp_path / "b.json", 80, group)
    cell = json.loads(dipmark("capacity", after, "--compare", before, "--json").stdout)["cells"][0]
    assert cell["ratio_to_before"]["entropy_per_word"]["value"] == pytest.approx(0.5)
    done = dipmark("capacity", after, "--compare", before, "--plot", tmp_path / "both.png")
    assert done.returncode == 0 and "[red]" in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-t", 0], "greedy"),
        (["--output", "missing/run.json"], "Cannot write"),
        (["--output", "dipmark.toml"], "overwrite"),
        (["--compare", "dipmark.toml"], "not a run"),
    ],
)
def test_mistakes_are_refused_before_the_run(config_file, arguments, cause):
    saved = save_run(config_file.parent / "a.json", 40, "all")
    done = dipmark("capacity", saved, "--config", config_file, *arguments, cwd=config_file.parent)
    assert done.returncode == 2 and cause in done.stderr
