"""The real nginx and LiteLLM on loopback, and the recipes in server/ with this machine's addresses."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from dipmark_vllm.launch.local_server import free_port
from tests.support import missing, program, wait_for

ROOT = Path(__file__).parents[1]
LITELLM = ROOT / ".tools/litellm/bin/litellm"
# LiteLLM would otherwise fetch prices, lists and tokenizers, and read any .env file above it.
LITELLM_OFFLINE = {
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",
}
_NGINX = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  {server}
}}"""


def recipe(name, replacements):
    text = (ROOT / "server" / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


@contextmanager
def nginx(folder, server_block, port):
    """The block may name tls.crt and tls.key, which are made for 127.0.0.1."""
    certificate = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    certificate += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run([program("openssl"), "req", *certificate], cwd=folder, check=True)
    (folder / "nginx.conf").write_text(_NGINX.format(server=server_block))
    with _listening([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port):
        yield f"https://127.0.0.1:{port}"


def nginx_recipe(folder, server_url, verifier_url):
    port = free_port()
    here = {"listen 443": f"listen 127.0.0.1:{port}", "/etc/nginx/": ""}
    here |= {"http://127.0.0.1:8000": server_url, "http://127.0.0.1:8100": verifier_url}
    return nginx(folder, recipe("nginx.conf", here), port)


@contextmanager
def litellm_recipe(folder, server, api_keys):
    if not LITELLM.exists():
        missing("LiteLLM, which .ci/run installs")
    here = {"http://127.0.0.1:8000": server.url, "Qwen/Qwen3-8B": server.model}
    (folder / "litellm.yaml").write_text(recipe("litellm.yaml", here))
    port = free_port()
    command = [LITELLM, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    environment = {"PATH": os.defpath, "HOME": str(folder), **LITELLM_OFFLINE, **api_keys}
    with _listening(command, port, cwd=folder, env=environment):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def _listening(command, port, **options):
    def is_listening():
        assert process.poll() is None, f"{command[0]} has stopped"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, **options) as process:
        try:
            wait_for(is_listening, seconds=300)
            yield
        finally:
            process.terminate()
