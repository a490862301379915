"""The verifier as its own process, and in this one."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import httpx
from fastapi.testclient import TestClient

from dipmark_vllm.models.base import LanguageModel, ModelError, Predictions
from dipmark_vllm.verifier.analysts import Door
from dipmark_vllm.verifier.service import verifier_app
from dipmark_vllm.verifier.state import Verifier, open_signer

DIPMARK = (sys.executable, "-m", "dipmark_vllm")


class Service(NamedTuple):
    url: str
    http: httpx.Client
    process: subprocess.Popen
    log: Path


@contextmanager
def verifier(config, *options, command=DIPMARK, **environment):
    command = [*command, "verifier", "--config", config, "--port", 0, *options]
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(
            [*map(str, command)], stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | environment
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


def client_for(config, door=None, **options):
    """Its `verifier` takes up a changed config on `refresh()`."""
    state = Verifier(config, door or Door("127.0.0.1"), signer=open_signer(config, None), **options)
    client = TestClient(verifier_app(state), "http://127.0.0.1")
    client.verifier = state
    return client


def bearer(api_key):
    return {"Authorization": f"Bearer {api_key}"}


class FlakyModel(LanguageModel):
    """It shares the detector's tokenizer. It fails while `is_down`."""

    name, context_length = "/srv/models/flaky", 300

    def __init__(self, detector):
        self.tokenizer = detector.keys[0].tokenizer
        self.is_down = False

    def encode(self, text, special_tokens=False):
        if self.is_down:
            raise ModelError(f"{self.name} answered 503")
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode_chat(self, prompt):
        return None

    def predict(self, pieces):
        if self.is_down:
            return [ModelError(f"{self.name} answered 503") for _ in pieces]
        predictions = [Predictions.certain(piece.wanted) for piece in pieces]
        for each in predictions:
            each.rival_logprobs[:, 0] = -5
        return predictions
