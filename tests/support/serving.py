"""A server on loopback, in a thread or in a process, and a client for it."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import uvicorn
from support.factories import ROOT

from modeling_hhrrs import HHRRSForConditionalGeneration, HHRRSPipeline, ReviewTable
from modeling_hhrrs.serving.api import create_app

TIMEOUT_SECONDS = 60


class Response(NamedTuple):
    status: int
    body: object
    headers: object


class Client(NamedTuple):
    port: int

    def request(self, method, path, body=None, headers=None):
        """Sends `body` as JSON, unless it is bytes."""
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, content, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return Response(response.status, json.loads(text) if is_json else text, response.headers)

    def summarize(self, body, query="", headers=None):
        return self.request("POST", f"/summarize{query}", body, headers)

    def open_request(self, content, content_length=None):
        """A connection that has sent `content` to /summarize, and has not read the response."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request("POST", "/summarize", content, {"Content-Length": str(content_length or len(content))})
        return connection

    def get_metric(self, name):
        lines = self.request("GET", "/metrics").body.splitlines()
        return next((float(line.split()[-1]) for line in lines if line.startswith(f"{name} ")), None)


class BlockingPipeline:
    """A pipeline that records its batches, and holds each until `released` is set."""

    def __init__(self, pipeline):
        self.pipeline = pipeline
        self.batches = []
        self.released = threading.Event()

    def __getattr__(self, name):
        return getattr(self.pipeline, name)

    def __call__(self, reviews, **options):
        self.batches.append([review["text"] for review in reviews])
        assert self.released.wait(TIMEOUT_SECONDS)
        return self.pipeline(reviews, **options)


def create_pipeline(model_directory, history=None, **options):
    model = HHRRSForConditionalGeneration.from_pretrained(model_directory)
    # In a tiny model's long summaries, beams tie to the last bit, and rounding then chooses among them.
    return HHRRSPipeline(model, history or ReviewTable(), device="cpu", max_length=8, **options)


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serve_in_thread(pipeline, max_queue_size=128, **options):
    """Yields a client of `create_app(pipeline, ...)`."""
    app = create_app(pipeline, max_queue_size=max_queue_size, **options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def start_fork_server():
    """Yields a function that runs `hhrrs ARGV --port 0` in a new process, and returns its id and a client.

    The processes are forked from one that has imported the package, which saves seconds for each.
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", _FORK_SERVER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    ) as process:

        def start_server(*argv):
            print(json.dumps([os.getcwd(), *map(str, argv), "--port", "0"]), file=process.stdin, flush=True)
            lines, process_id = [], None
            for line in process.stdout:
                lines.append(line)
                assert process_id is None or not line.startswith("Exited"), "".join(lines)
                if line.startswith("Process"):
                    process_id = int(line.split()[-1])
                if line.startswith("Serving on"):
                    return process_id, Client(int(line.rpartition(":")[2]))
            raise AssertionError("".join(lines))

        yield start_server


# Each line of stdin, and its end, kills the previous child and waits for it to exit.
_FORK_SERVER = """
import json, os, signal, sys
import modeling_hhrrs.cli.serve, modeling_hhrrs.serving.api
from modeling_hhrrs.cli import main

line = sys.stdin.readline()
while line:
    if (process_id := os.fork()) == 0:
        print("Process", os.getpid(), flush=True)
        try:
            directory, *argv = json.loads(line)
            os.chdir(directory)
            main(argv)
        except BaseException as error:
            print(repr(error))
        print("Exited", flush=True)
        os._exit(1)
    line = sys.stdin.readline()
    os.kill(process_id, signal.SIGKILL)
    os.waitpid(process_id, 0)
os._exit(0)
"""
