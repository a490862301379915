"""The package as users get it: built, then installed outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks.processes import verifier
from dipmark_vllm.keys.config import KeyConfig
from tests.samples import JOURNEYS, parsed
from tests.support import MODEL, dipmark, program

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(program("uv"), "build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
        entry_points = archive.read(
            next(n for n in archive.namelist() if n.endswith("entry_points.txt"))
        ).decode()
    files = (path for path in (ROOT / "dipmark_vllm").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    modules = re.findall(r"= ([\w.]+):", entry_points)
    assert "[vllm.logits_processors]" in entry_points
    assert {module.replace(".", "/") + ".py" for module in modules} <= packed


def test_installing_beside_vllm_changes_no_other_package(wheel):
    plan = run("uv", "pip", "install", "--dry-run", "--python", sys.executable, f"{wheel}[serve]").stderr
    assert set(re.findall(r"^ [-+~] ([\w.-]+)", plan, re.MULTILINE)) == {"dipmark-vllm"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_detects_without_torch_or_vllm(source, wheel, tmp_path, marked_ids):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    environment = tmp_path / "environment"
    run("uv", "venv", "--python", sys.executable, environment)
    run(
        "uv",
        "pip",
        "install",
        "--python",
        environment,
        wheel if source == "wheel" else f"git+{ROOT.as_uri()}",
    )
    installed = json.loads(run("uv", "pip", "list", "--format", "json", "--python", environment).stdout)
    assert not {each["name"] for each in installed} & {"torch", "vllm", "triton", "transformers"}

    command = environment / "bin" / "dipmark"
    assert "detect" in run(command, "--help", cwd=tmp_path).stdout  # which imports every command
    run(command, "keygen", "--tokenizer", MODEL, "--id", "main", cwd=tmp_path)
    ids = marked_ids(KeyConfig.load(tmp_path / "dipmark.toml").keys["main"].watermark)
    lines = [json.dumps({"token_ids": each}) for each in (ids, list(range(100, 200)))]
    (tmp_path / "texts.jsonl").write_text("\n".join(lines))
    found = run(command, "detect", "--json", "--config", "dipmark.toml", "texts.jsonl", cwd=tmp_path).stdout
    marked, unmarked = (json.loads(line)["log10_p"] for line in found.splitlines())
    assert marked < -8 < unmarked


def test_the_verifiers_extras_read_documents_and_sign_without_torch(wheel, tmp_path):
    extras = re.search(r"/source(\[.*\])", (ROOT / "server/verifier/Dockerfile").read_text())[1]
    environment = tmp_path / "environment"
    run("uv", "venv", "--python", sys.executable, environment)
    run("uv", "pip", "install", "--python", environment, f"{wheel}{extras}")
    assert "torch" not in run("uv", "pip", "list", "--python", environment).stdout

    config = shutil.copy(JOURNEYS / "key.toml", tmp_path)
    documents = [
        file for file in sorted(JOURNEYS.iterdir()) if file.suffix in (".pdf", ".doc", ".odt", ".eml")
    ]
    with verifier(config, command=[environment / "bin" / "dipmark"]) as service:
        files = [("file", (file.name, file.read_bytes())) for file in documents]
        there = service.http.post("/v1/watermark/detect", files=files, data={"sign": "true"}).json()[
            "results"
        ]
    here = parsed(dipmark("detect", "--json", "--config", config, *documents).stdout)
    assert [each.get("log10_p") for each in there] == [each.get("log10_p") for each in here]
    assert sum(each.get("verdict") == "watermarked" and "signed" in each for each in there) >= 8
