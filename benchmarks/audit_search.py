"""What fingerprints cost to make and to search: python -m benchmarks.audit_search

The log repeats a block of synthetic replies, of which a tenth end in a disclaimer. One reply is there once.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from dipmark_vllm.audit.fingerprints import Fingerprinter
from dipmark_vllm.audit.log import AuditLog, AuditRecord, timestamp

BLOCK = 1000
REPLY_WORDS = 225  # about 300 tokens
_WORDS = re.findall("[a-z]+", (Path(__file__).parents[1] / "LICENSE").read_text())


def prose(rng: np.random.Generator, words: int) -> str:
    return " ".join(_WORDS[number] for number in rng.integers(len(_WORDS), size=words))


def write(log: Path, fingerprinter: Fingerprinter, replies: list[str], request_id: str) -> None:
    record = AuditRecord(
        timestamp(time.time()), request_id, 0, "acme", "org/model", "marked", "policy", "k", 300, -20.5, True
    )
    AuditLog(log).append([record._replace(fingerprints=each) for each in fingerprinter.sealed(replies)])


def main(lines: int = 1_000_000) -> None:
    rng = np.random.default_rng(0)
    disclaimer = prose(rng, 30)
    replies = [f"{prose(rng, REPLY_WORDS)} {'' if number % 10 else disclaimer}" for number in range(BLOCK)]
    wanted = f"{prose(rng, REPLY_WORDS)} {disclaimer}"
    with TemporaryDirectory() as folder:
        secret, log, reply = (Path(folder, name) for name in ("secret", "audit.jsonl", "reply.txt"))
        fingerprinter = Fingerprinter.load_or_create(secret)
        reply.write_text(wanted)
        write(log, fingerprinter, replies, f"chatcmpl-{0:016x}")
        block = log.read_bytes()
        write(log, fingerprinter, [wanted], "wanted")
        command = [sys.executable, "-m", "dipmark_vllm", "audit", log, "--find", reply]
        blocks = 1
        for size in (lines // 10, lines):
            with log.open("ab") as file:
                file.writelines([block] * (size // BLOCK - blocks))
            blocks = size // BLOCK
            with subprocess.Popen(
                [*command, "--audit-secret", secret, "--json"], stdout=subprocess.PIPE
            ) as run:
                found = json.loads(run.stdout.read())
                usage = os.wait4(run.pid, 0)[2]
            assert [match["request_id"] for match in found["matches"]] == ["wanted"]
            print(
                f"{found['searched']:,} lines of {len(block) // BLOCK} bytes: "
                f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB"
            )


if __name__ == "__main__":
    typer.run(main)
