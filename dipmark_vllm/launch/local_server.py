"""A server on a free loopback port, for as long as a `with` block lasts."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.launch.plan import Launch, plan_launch

_START_SECONDS = 1200  # a first start downloads the model
_STOP_SECONDS = 20


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def local_server(
    config: Path,
    log: Path,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] = os.environ,
    plugins: Sequence[str] = ("dipmark",),
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Its URL, and its process."""
    port = free_port()
    launch = plan_launch(
        config, [*arguments, "--port", str(port)], plugins, {**environment, "VLLM_HOST_IP": "127.0.0.1"}
    )
    with running(launch, log) as process:
        url = f"http://127.0.0.1:{port}"
        wait_until_healthy(url, process, log)
        yield url, process


@contextmanager
def running(launch: Launch, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            launch.command, env=launch.environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group is ours: workers that outlived the server
        process.wait()


def wait_until_healthy(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(0.5)
    lines = log.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "Error: " in line and "WARNING" not in line]
    raise DipmarkError(f"vLLM did not start. {errors[0] if errors else ''}\nIts log is {log}")
