"""Language models that read a text for the detector. They see the text, and never a key."""

import os
from pathlib import Path

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models.base import LanguageModel, Predictions, Prompt

__all__ = ["LanguageModel", "Predictions", "Prompt", "open_model"]


def open_model(location: str | os.PathLike[str], folder: Path = Path()) -> LanguageModel:
    """The model at a vLLM server's URL, in a folder (taken from `folder`), or on the hub."""
    from dipmark_vllm.keys.config import resolve

    name = os.fspath(location)
    if "://" in name:
        from dipmark_vllm.models.remote import RemoteModel

        return RemoteModel(name)
    try:
        from dipmark_vllm.models.local import LocalModel
    except ModuleNotFoundError as error:
        raise DipmarkError(
            f"Running the model {name} needs {error.name}. Install dipmark-vllm with the extra "
            "`transformers`, give --with-model the URL of a vLLM server, or pass --no-model."
        ) from None
    path = resolve(name, folder)
    return LocalModel(str(path) if path.is_dir() else name, name)
