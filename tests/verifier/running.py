"""The verifier in this process."""

from fastapi.testclient import TestClient

from dipmark_vllm.models.base import LanguageModel, ModelError, Predictions
from dipmark_vllm.verifier.analysts import Door
from dipmark_vllm.verifier.service import verifier_app
from dipmark_vllm.verifier.state import Verifier, open_signer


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
