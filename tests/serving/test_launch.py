"""What `dipmark serve` asks of vLLM."""

from pathlib import Path

import pytest

from dipmark_vllm import DipmarkError
from dipmark_vllm.launch import plan as launch
from tests.support import dipmark

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def plan(*arguments, environment=NO_GPU, **options):
    return launch.plan_launch(Path("keys.toml"), arguments, environment=environment, **options)


def test_without_a_key_config_it_names_the_command_that_makes_one(tmp_path):
    for arguments in ([], ["--config", tmp_path / "missing.toml"]):
        refused = dipmark("serve", *arguments, "--port", 1)
        assert refused.returncode == 2 and "dipmark keygen" in refused.stderr
    assert not list(tmp_path.iterdir())


def test_defaults_on_a_cpu():
    planned = plan()
    assert (planned.model, planned.url) == (launch.CPU_MODEL, "http://127.0.0.1:8000")
    assert "--host 127.0.0.1" in " ".join(planned.command)
    assert planned.environment["DIPMARK_CONFIG"] == str(Path("keys.toml").absolute())


def test_flags_and_the_config_file_win_over_defaults(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("model: theirs\nhost: 0.0.0.0\nmax_num_seqs: 2\nserved-model-name: [alias]\n")
    planned = plan("--port=9", "--dtype", "bfloat16", "--no-enforce-eager", vllm_config=file)
    assert (planned.model, planned.url) == ("alias", "http://127.0.0.1:9")
    assert not {"--host", "--max-num-seqs", "--enforce-eager", "float32", launch.CPU_MODEL} & set(
        planned.command
    )


def test_other_plugins_stay_loaded():
    assert "lora_filesystem_resolver" in plan().environment["VLLM_PLUGINS"].split(",")
    assert (
        plan(environment={**NO_GPU, "VLLM_PLUGINS": "theirs"}).environment["VLLM_PLUGINS"] == "theirs,dipmark"
    )


def test_on_a_gpu_it_needs_a_model_and_adds_only_the_worker(monkeypatch):
    monkeypatch.setattr(launch, "_has_cuda_device", lambda _: True)
    assert plan("m").command[4:] == [
        "m",
        "--host",
        "127.0.0.1",
        "--worker-cls",
        "dipmark_vllm.plugin.worker.Worker",
    ]
    with pytest.raises(DipmarkError, match="Name the model"):
        plan()
