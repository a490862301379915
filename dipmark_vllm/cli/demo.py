"""`dipmark demo`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dipmark_vllm.errors import DipmarkError

# The small model has little entropy, and this prompt with these settings gives it enough.
PROMPT = "Write a short story about a lighthouse keeper who finds something strange."
SETTINGS = {"temperature": 1.0, "top_p": 0.95, "max_tokens": 100}


def demo(
    folder: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the demo keeps its key, replies and log.")
    ] = Path(".demo"),
) -> None:
    """Serve a small model, and detect a marked and an unmarked reply."""
    from dipmark_vllm.detect import Detector
    from dipmark_vllm.keys.edits import create_config
    from dipmark_vllm.launch.device import CPU_MODEL
    from dipmark_vllm.launch.local_server import local_server

    config, log = folder / "dipmark.toml", folder / "server.log"
    if not config.exists():
        create_config(config, CPU_MODEL)
    print(
        f"Key config: {config}\nStarting vLLM with {CPU_MODEL}. That takes about a minute; its log is {log}."
    )
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    with local_server(config, log, [CPU_MODEL], environment) as (url, _):
        import openai

        by_count = Detector.from_config(config, model=False)
        with_model = Detector.from_config(config, model=url)
        direct = openai.DefaultHttpxClient(trust_env=False)  # a proxy cannot reach this loopback port
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=direct)
        for name, toggle in (("marked", {}), ("unmarked", {"watermarking": False})):
            print(f"\n--- The {name} reply, with extra_body={toggle} ---", flush=True)
            text = ""
            for chunk in client.chat.completions.create(
                model=CPU_MODEL,
                messages=[{"role": "user", "content": PROMPT}],
                stream=True,
                extra_body={**SETTINGS, "min_tokens": SETTINGS["max_tokens"], **toggle},
            ):
                text += (piece := chunk.choices[0].delta.content or "")
                print(piece, end="", flush=True)
            (folder / f"{name}.txt").write_text(text, encoding="utf-8")
            result = with_model.detect(text)
            print(
                f"\n\n=> {result.verdict}: p = {result.p_value:.2g} over {result.scored_tokens} tokens with "
                f"the model's help, and {by_count.detect(text).p_value:.2g} without it"
            )
            if name == "marked" and result.verdict != "watermarked":
                raise DipmarkError(f"The marked reply was not detected. See {log}.")
    print(
        f"\nFor the full verdicts: dipmark detect --config {config} {folder}/marked.txt {folder}/unmarked.txt"
    )


def register(app: typer.Typer) -> None:
    app.command()(demo)
