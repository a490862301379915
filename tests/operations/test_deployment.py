"""What can be checked of server/ without a container engine, a cluster or a GPU."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from dipmark_vllm import Detector, DipmarkError
from tests.support import dipmark, program

ROOT = Path(__file__).parents[2]
SERVER = ROOT / "server"
VLLM_CONFIGS = ["one-gpu.yaml", "tensor-parallel.yaml"]
KUBERNETES_VERSION = "1.33"

pytestmark = pytest.mark.slow


def manifest(file="kubernetes.yaml"):
    return {each["kind"]: each for each in yaml.safe_load_all((SERVER / file).read_text())}


def instruction(name, file="Dockerfile"):
    return re.search(rf"^{name} (.*)", (SERVER / file).read_text(), re.MULTILINE)[1]


def launches():
    """The arguments of `dipmark serve` in each deployment, with the image's paths as this checkout's."""
    pod = manifest()["Deployment"]["spec"]["template"]["spec"]
    in_containers = [json.loads(instruction("CMD")), pod["containers"][0]["args"]]
    every = [*in_containers, *(["--vllm-config", f"/etc/vllm/{name}"] for name in VLLM_CONFIGS)]
    return [[word.replace("/etc/vllm", str(SERVER)) for word in words] for words in every]


def test_vllm_accepts_every_deployments_arguments_on_a_gpu_only():
    from vllm.reasoning import ReasoningParserManager

    from dipmark_vllm.launch.main import parse

    found = []
    for words in launches():
        words = [word.replace("--vllm-config", "--config") for word in words]
        command, args = parse("cuda", words)
        command.validate(args)
        assert args.reasoning_parser in ReasoningParserManager.list_registered()
        found.append((args.model, args.tensor_parallel_size, args.host))
        with pytest.raises(DipmarkError, match="no GPU is visible"):
            parse("cpu", words)
    assert found == [
        ("Qwen/Qwen3-8B", 1, "0.0.0.0"),
        ("Qwen/Qwen3-8B", 1, "0.0.0.0"),
        ("Qwen/Qwen3-8B", 1, "127.0.0.1"),
        ("Qwen/Qwen3-32B", 4, "127.0.0.1"),
    ]


@pytest.mark.parametrize("words", launches())
def test_no_deployment_starts_without_a_key_config(words, tmp_path, monkeypatch):
    assert json.loads(instruction("ENTRYPOINT")) == ["dipmark", "serve"]
    monkeypatch.setenv("DIPMARK_CONFIG", str(tmp_path / "not-mounted.toml"))
    done = dipmark("serve", *words, timeout=60)
    assert done.returncode == 2
    assert "dipmark keygen" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["kubernetes.yaml", "verifier/kubernetes.yaml"])
def test_the_manifest_follows_the_kubernetes_schema(file):
    resources = manifest(file)
    for resource in resources.values():
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    resources["Deployment"]["spec"]["replica"] = 2
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resources["Deployment"], KUBERNETES_VERSION, strict=True)


def test_a_rollout_needs_no_spare_gpu_and_outlasts_the_start():
    spec = manifest()["Deployment"]["spec"]
    probe = spec["template"]["spec"]["containers"][0]["startupProbe"]
    assert spec["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert spec["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


def test_pods_mount_the_whole_secret_where_the_image_looks():
    """A subPath would leave out secret files, and would never see a change."""
    specs = [
        ("Dockerfile", manifest()["Deployment"]["spec"]),
        ("Dockerfile", manifest()["CronJob"]["spec"]["jobTemplate"]["spec"]),
        ("verifier/Dockerfile", manifest("verifier/kubernetes.yaml")["Deployment"]["spec"]),
    ]
    for dockerfile, spec in specs:
        config = Path(instruction("ENV", dockerfile).removeprefix("DIPMARK_CONFIG="))
        pod = spec["template"]["spec"]
        volume, mount = pod["volumes"][0], pod["containers"][0]["volumeMounts"][0]
        assert volume["name"] == mount["name"]
        assert not volume["secret"].get("optional")
        assert Path(mount["mountPath"]) == config.parent and "subPath" not in mount


def test_alerts_fire_when_they_should_and_not_otherwise():
    cases = Path(__file__).with_name("alert_cases.yaml")
    done = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    alerts = set(re.findall(r"alert: (\w+)", (SERVER / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", cases.read_text()))


def test_the_client_example_gets_one_marked_reply(server):
    command = [sys.executable, SERVER / "client.py", f"{server.url}/v1", "--max-tokens", "48", "--seed", "1"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    replies = {reply["id"]: reply["text"] for reply in map(json.loads, lines)}
    detector = Detector.from_config(server.config, passage_search=False)
    assert detector.detect(replies["marked"]).p_value < 1e-3 < detector.detect(replies["unmarked"]).p_value


def test_the_changelog_and_every_image_tag_have_the_packages_version():
    root = Path(__file__).parents[2]
    version = tomllib.loads((root / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (root / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
    files = [file for folder in ("server", "docs") for file in (root / folder).rglob("*") if file.is_file()]
    text = b"".join(file.read_bytes() for file in files)
    assert set(re.findall(rb"dipmark-(?:vllm|verifier):([\d.]+)", text)) == {version.encode()}
