import os
import subprocess
import sys

import pytest

from dipmark_vllm.draw.kernels import fields
from dipmark_vllm.scheme import Request, Sampling, Watermark
from tests.support import SECRET


def forms_of_the_secret():
    """As it is typed, and as the numbers that a kernel would hold if it were compiled in."""
    secret = bytes.fromhex(SECRET)
    record = fields.pack_request(Request(Watermark(secret), Sampling(), 0, 0), 1, 100)
    words = [int(word) for word in record[fields.SECRET_STATE.value :][:4]]
    as_text = [f"{word:d}" for word in words] + [f"{word % 2**64:d}" for word in words]
    as_bytes = [word.to_bytes(8, "little", signed=True) for word in words]
    return [secret, SECRET.encode(), *(text.encode() for text in as_text), *as_bytes]


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [50_257, 262_208])
def test_every_kernel_compiles_for_sm90_and_its_cache_holds_no_secret(vocab, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    command = [sys.executable, "-m", "tests.draw.compile_for_sm90", str(vocab)]
    compiled = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    assert [int(line.split()[1]) > 0 for line in compiled.stdout.splitlines()] == [True] * 5

    cached = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not any(form in cached for form in forms_of_the_secret())
    assert b"%d" % vocab in cached  # the control: what is compiled in does show
