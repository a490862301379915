"""The verifier under many, large, stalled and abandoned requests."""

import io
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from zipfile import ZipFile

import httpx
import psutil
import pytest
import uvicorn

from benchmarks.processes import DIPMARK, verifier
from dipmark_vllm import Detector
from dipmark_vllm.reading import sandbox
from dipmark_vllm.verifier import intake
from dipmark_vllm.verifier.paths import DETECT
from tests.samples import HUMAN, JOURNEYS, MARKED
from tests.support import program, wait_for
from tests.verifier.running import client_for

LARGE = {"text": "a " * 600_000}


@pytest.fixture
def held(monkeypatch):
    """Large texts wait in the detector until `release` is set. `started` lists those that got there."""
    started, release, detect_many = [], threading.Event(), Detector.detect_many

    def holding(self, texts, detail):
        texts = list(texts)
        if len(texts[0]) > 1 << 20:
            started.append(texts)
            assert release.wait(60)
            texts = ["a"]
        return detect_many(self, texts, detail)

    monkeypatch.setattr(Detector, "detect_many", holding)
    yield started, release
    release.set()


@contextmanager
def listening(config):
    """The port of a real server in this process, where its limits can be patched."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(client_for(config).app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def upload(port, body, length=None, content_type="application/json"):
    head = f"POST {DETECT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type}\r\n"
    head += f"Content-Length: {length or len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(head.encode() + body)
    return connection


def test_the_queue_is_bounded_and_large_texts_never_block_a_small_one(config, held):
    _, release = held
    with client_for(config) as client, ThreadPoolExecutor(17) as pool:
        large = [pool.submit(client.post, DETECT, json=LARGE) for _ in range(17)]
        turned_away = next(as_completed(large)).result()
        assert turned_away.status_code == 503 and turned_away.headers["Retry-After"]
        assert client.post(DETECT, json={"text": MARKED}).json()["verdict"] == "watermarked"
        release.set()
        assert sorted(future.result().status_code for future in large) == [200] * 16 + [503]


def test_a_stalled_upload_times_out(config, monkeypatch):
    monkeypatch.setattr(intake, "IDLE_SECONDS", 0.1)
    with listening(config) as port, upload(port, b"{", 100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.slow
def test_an_abandoned_request_is_not_computed(config, held):
    started, release = held
    body = b'{"text": "%s"}' % LARGE["text"].encode()
    with listening(config) as port, upload(port, body) as first:
        wait_for(lambda: started)
        upload(port, body).close()
        time.sleep(1)  # for the server to see it go
        release.set()
        assert first.recv(100).startswith(b"HTTP/1.1 200")
    assert len(started) == 1


@pytest.mark.slow
def test_dropped_uploads_are_quiet_and_a_stalled_one_does_not_outlast_sigterm(config):
    with verifier(config) as service:
        port = service.http.base_url.port
        upload(port, b"{", 100).close()
        wait_for(lambda: "status=499" in service.log.read_text())
        assert "Traceback" not in service.log.read_text()
        with upload(port, b"{", 100):
            service.http.get("/health")
            service.process.terminate()
            service.process.wait(intake.IDLE_SECONDS - 5)


@pytest.mark.slow
def test_uploads_never_touch_the_disk(config_file, tmp_path):
    trace = tmp_path / "trace"
    strace = [program("strace"), "--follow-forks", "--seccomp-bpf", "--trace=openat,creat", "-o", trace]
    names = ("zip.zip", "doc.doc", "eml-attachment.eml", "pdf-latex-2col.pdf")
    files = [("file", (name, (JOURNEYS / name).read_bytes())) for name in names]
    files.append(("file", ("large.txt", HUMAN.encode() * 120)))  # over the size that Starlette spools
    with verifier(config_file, command=[*strace, *DIPMARK], PYTHONDONTWRITEBYTECODE="1") as service:
        try:
            start_up = trace.read_text()
            results = service.http.post(DETECT, files=files).json()["results"]
        finally:
            psutil.Process(service.process.pid).children()[0].terminate()
        service.process.wait(60)

    def written(lines):
        return set(re.findall(r'"([^"]+)", [^)]*O_(?:WRONLY|RDWR|CREAT|TMPFILE)', lines)) - {"/dev/null"}

    assert len(results) >= len(files) and all("verdict" in result for result in results)
    assert written(trace.read_text().removeprefix(start_up)) == set()
    assert any("signing-key" in name for name in written(start_up))  # the control


@pytest.mark.slow
def test_hanging_up_ends_the_parser_and_leaves_the_rest_of_a_zip_unread(config, monkeypatch):
    parsers, new_reader = [], sandbox._new_reader

    def frozen_parser():
        parsers.append(new_reader())
        os.kill(parsers[-1].process.pid, signal.SIGSTOP)
        return parsers[-1]

    monkeypatch.setattr(sandbox, "_idle_readers", [])
    monkeypatch.setattr(sandbox, "_new_reader", frozen_parser)
    with ZipFile(archive := io.BytesIO(), "w") as pages:
        for number in range(3):
            pages.writestr(f"{number}.html", "<html><body><p>Hello</p></body></html>")
    form = httpx.Request("POST", "/", files={"file": ("pages.zip", archive.getvalue())})
    with listening(config) as port:
        uploads = [upload(port, form.read(), content_type=form.headers["Content-Type"]) for _ in range(4)]
        wait_for(lambda: len(parsers) == 4)
        with upload(port, b'{"text": "a"}') as pasted:
            assert pasted.recv(100).startswith(b"HTTP/1.1 200")
        for connection in uploads:
            connection.close()
        wait_for(lambda: all(parser.process.poll() for parser in parsers))
    assert len(parsers) == 4
