"""What `dipmark serve` asks of vLLM."""

from pathlib import Path

import pynvml
import pytest

from dipmark_vllm import DipmarkError
from dipmark_vllm.launch.device import CPU_MODEL, GPU_WORKER, find_device
from dipmark_vllm.launch.main import parse
from dipmark_vllm.launch.plan import plan_launch
from tests.support import dipmark


def environment_of(**environment):
    return plan_launch(
        Path("keys.toml"), [], environment={"CUDA_VISIBLE_DEVICES": "", **environment}
    ).environment


@pytest.mark.slow
def test_without_a_key_config_it_names_the_command_that_makes_one(tmp_path):
    for arguments in ([], ["--config", tmp_path / "missing.toml"]):
        refused = dipmark("serve", *arguments, "--port", 1)
        assert refused.returncode == 2 and "dipmark keygen" in refused.stderr
    assert not list(tmp_path.iterdir())


def test_every_process_gets_the_config_and_ray_passes_it_on():
    environment = environment_of(VLLM_RAY_EXTRA_ENV_VARS_TO_COPY="THEIRS")
    assert environment["DIPMARK_CONFIG"] == str(Path("keys.toml").absolute())
    assert {"THEIRS", "DIPMARK_CONFIG"} < set(environment["VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"].split(","))


def test_the_plugins_are_those_that_vllm_would_load_and_ours():
    plugins = environment_of()["VLLM_PLUGINS"].split(",")
    assert "lora_filesystem_resolver" in plugins and "lora_hf_hub_resolver" not in plugins
    assert environment_of(VLLM_PLUGINS="theirs")["VLLM_PLUGINS"] == "theirs,dipmark"


@pytest.mark.parametrize("fault", ["DRIVER_NOT_LOADED", "LIB_RM_VERSION_MISMATCH", "NO_PERMISSION"])
def test_a_broken_driver_stops_the_server(fault, monkeypatch):
    def start():
        raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{fault}"))

    monkeypatch.setattr(pynvml, "nvmlInit", start)
    with pytest.raises(DipmarkError, match="driver does not work"):
        find_device({})
    assert find_device({"VLLM_TARGET_DEVICE": "cpu"}) == "cpu"


def test_an_image_for_gpus_never_falls_back():
    with pytest.raises(DipmarkError, match="no GPU is visible"):
        find_device({"VLLM_TARGET_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.slow
class TestArguments:
    def test_defaults_on_a_cpu(self):
        _, args = parse("cpu", [])
        assert (args.model, args.host, args.dtype) == (CPU_MODEL, "127.0.0.1", "float32")

    def test_flags_and_the_config_file_win_over_defaults(self, tmp_path):
        file = tmp_path / "vllm.yaml"
        file.write_text("model: theirs\nhost: 0.0.0.0\nmax_num_seqs: 2\n")
        _, args = parse("cpu", ["--dtype", "bfloat16", "--no-enforce-eager", "--config", str(file)])
        assert (args.model, args.host, args.max_num_seqs) == ("theirs", "0.0.0.0", 2)
        assert (args.dtype, args.enforce_eager) == ("bfloat16", False)

    def test_on_a_gpu_the_model_may_follow_flags_and_must_be_named(self):
        _, args = parse("cuda", ["--port", "9000", "theirs"])
        assert (args.model, args.port, args.worker_cls, args.dtype) == ("theirs", 9000, GPU_WORKER, "auto")
        with pytest.raises(DipmarkError, match="Name the model"):
            parse("cuda", [])


@pytest.mark.parametrize(
    ("flags", "setting"), [([], None), (["--no-keyed-drafts"], "0"), (["--keyed-drafts"], "1")]
)
def test_keyed_drafts_are_left_to_the_default_unless_a_flag_is_given(
    config, run, monkeypatch, flags, setting
):
    environments = []
    monkeypatch.setattr(
        "os.execve", lambda _program, _arguments, environment: environments.append(environment)
    )
    run("serve", "--config", config, *flags)
    assert environments[0].get("DIPMARK_KEYED_DRAFTS") == setting
