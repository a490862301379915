import os
import subprocess
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from dipmark_vllm import child as protocol
from dipmark_vllm.child import Child, ChildEnded
from tests.support import wait_for

SOURCE = """
import os, time
from dipmark_vllm.child import Parent

def answers_to(then, data):
    print("noise", flush=True)
    yield from data.decode().split(",")
    if then == "hang":
        time.sleep(600)
    if then == "crash":
        os._exit(3)
    if then == "grow":
        bytearray(1 << 30)

Parent(memory_bytes=1 << 28).serve(answers_to)
"""


@pytest.fixture
def child(tmp_path):
    (tmp_path / "splitter.py").write_text(SOURCE)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with closing(Child("splitter", os.environ | {"PYTHONPATH": path})) as child:
        yield child


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(protocol, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_each_request_gets_its_own_stream_of_answers(child):
    assert list(child.ask(None, b"a,\n,", seconds=60)) == ["a", "\n", ""]
    assert list(child.ask(None, b"b" * 1_000_000, seconds=60)) == ["b" * 1_000_000]


@pytest.mark.parametrize("then", ["crash", "grow"])
def test_the_answers_before_a_crash_or_the_memory_limit_arrive(child, then):
    answers = child.ask(then, b"a", seconds=60)
    assert next(answers) == "a"
    with pytest.raises(ChildEnded, match="crashed"):
        next(answers)


def test_a_child_that_hangs_runs_out_of_time(child):
    with pytest.raises(ChildEnded, match="ran out of time"):
        list(child.ask("hang", seconds=0.2))
    assert not child.is_alive


def test_the_callers_own_time_is_not_counted(child, clock):
    answers = child.ask("hang", b"a,b", seconds=60)
    assert next(answers) == "a"
    clock.now = 1000
    assert next(answers) == "b"
    with pytest.raises(subprocess.TimeoutExpired):
        child.process.wait(0.3)


def test_stopping_kills_the_child_while_the_caller_is_busy(child):
    stop = threading.Event()
    answers = child.ask("hang", b"a", seconds=60, stop=stop)
    next(answers)
    stop.set()
    wait_for(lambda: not child.is_alive)
    with pytest.raises(ChildEnded, match="was stopped"):
        next(answers)


def test_answers_that_nobody_reads_cannot_reach_the_next_request(child):
    answers = child.ask(None, b"a,b", seconds=60)
    next(answers)
    answers.close()
    assert not child.is_alive
