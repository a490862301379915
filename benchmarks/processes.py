"""Programs that the benchmarks and the tests start: the verifier, and a browser."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import httpx

DIPMARK = (sys.executable, "-m", "dipmark_vllm")


class Service(NamedTuple):
    url: str
    http: httpx.Client
    process: subprocess.Popen
    log: Path


@contextmanager
def verifier(
    config: Path | str, *options: object, command: Sequence[str] = DIPMARK, **environment: str
) -> Iterator[Service]:
    words = [*command, "verifier", "--config", config, "--port", 0, *options]
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(
            [*map(str, words)], stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | environment
        ) as process,
    ):
        try:
            greeting = process.stdout.readline()
            assert greeting, Path(log.name).read_text()
            url = greeting.split()[-1]
            with httpx.Client(base_url=url, timeout=600) as http:
                yield Service(url, http, process, Path(log.name))
        finally:
            process.terminate()


@contextmanager
def browser_page(chromium: str | None, **options: Any) -> Iterator[Any]:
    """Without a path to Chromium, Playwright looks for its own."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(**options)
