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

from benchmarks.processes import verifier
from dipmark_vllm import Detector, DipmarkError
from dipmark_vllm.plugin.variables import AUDIT_LOG_VARIABLE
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


def server_pod():
    return manifest()["StatefulSet"]["spec"]["template"]


def canary_pod():
    return manifest()["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]


def launches():
    """The arguments of `dipmark serve` in each deployment, with the image's paths as this checkout's."""
    pod = server_pod()["spec"]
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
    resources["Service"]["spec"]["port"] = 80
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(resources["Service"], KUBERNETES_VERSION, strict=True)


def test_the_server_is_not_root_and_keeps_its_audit_log_and_its_model_on_volumes():
    pod = server_pod()["spec"]
    container, user = pod["containers"][0], pod["securityContext"]
    claims = {each["metadata"]["name"] for each in manifest()["StatefulSet"]["spec"]["volumeClaimTemplates"]}
    lasting = {Path(each["mountPath"]) for each in container["volumeMounts"] if each["name"] in claims}
    log = next(each["value"] for each in container["env"] if each["name"] == AUDIT_LOG_VARIABLE)
    home = re.search(r"HOME=(\S+)", (SERVER / "Dockerfile").read_text())[1]
    assert lasting == {Path(log).parent, Path(home, ".cache")}
    assert user["runAsNonRoot"] and instruction("USER") == f"{user['runAsUser']}:{user['fsGroup']}"
    assert pod["volumes"][0]["secret"]["defaultMode"] == 0o440  # its files belong to root


def test_the_network_policy_guards_the_server_and_lets_our_own_pods_in():
    policy = manifest()["NetworkPolicy"]["spec"]
    assert policy["podSelector"]["matchLabels"] == server_pod()["metadata"]["labels"]
    (rule,) = policy["ingress"]
    admitted = [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
    verifier_pod = manifest("verifier/kubernetes.yaml")["Deployment"]["spec"]["template"]
    assert all(admitted) and all(
        pod["metadata"]["labels"] in admitted for pod in (canary_pod(), verifier_pod)
    )


def test_the_canarys_command_passes_without_the_key_config(server, tmp_path):
    assert "dipmark-keys" not in json.dumps(canary_pod())
    container = canary_pod()["spec"]["containers"][0]
    with verifier(server.config) as service:
        here = {
            "http://dipmark:8000": server.url,
            "http://dipmark-verifier:8100": service.url,
            container["volumeMounts"][0]["mountPath"]: tmp_path,
        }
        _, *words = [here.get(word, word) for word in container["command"] + container["args"]]
        done = dipmark(*words, "--replies", 1, "--seed", 1, "--max-tokens", 72, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["ok", "unseen", "ok", "ok", "unseen"]


def test_pods_mount_the_whole_secret_where_the_image_looks():
    """A subPath would leave out secret files, and would never see a change."""
    specs = [
        ("Dockerfile", manifest()["StatefulSet"]["spec"]),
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


def test_the_reference_lists_every_reason_that_a_receipt_can_give():
    source = "".join(file.read_text() for file in (ROOT / "dipmark_vllm/plugin").rglob("*.py"))
    given = set(re.findall(r'(?:Refusal\(|Obstacle\(|Outcome\.[A-Z_]+,)\s*"(\w+)"', source))
    table = (ROOT / "docs/reference.md").read_text().partition("## Receipts' reasons")[2].partition("##")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    assert len(given) > 15 and given - listed == {"no_config"}  # a server without a config gives no receipts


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
    assert set(re.findall(rb"dipmark-(?:vllm|verifier):(\d+\.[\d.]+)", text)) == {version.encode()}
