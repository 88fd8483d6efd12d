import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException

import pytest
from support.factories import write_jsonl
from support.serving import TIMEOUT_SECONDS, Client

from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.serving.store import ReviewStore

WRITER_COUNT = 3
KILL_COUNT = 4


class Writer:
    """Changes one customer's reviews at random, and tracks their ratings by text."""

    def __init__(self, customer_id):
        self.customer_id = customer_id
        self.rng = random.Random(customer_id)
        self.acknowledged = {f"exported {index}": 3 for index in range(5)}
        self.attempted = self.acknowledged  # includes the change in flight
        self.has_written = threading.Event()

    def list_reviews(self, ratings):
        return [
            {"customer_id": self.customer_id, "product_id": "amp", "text": text, "rating": rating}
            for text, rating in ratings.items()
        ]

    def send_change(self, client):
        draw, existing = self.rng.random(), self.rng.sample(sorted(self.acknowledged), min(len(self.acknowledged), 1))
        if draw < 0.05:
            self.attempted = {}
            response = client.request("DELETE", f"/customers/{self.customer_id}")
        elif draw < 0.3:
            self.attempted = {text: rating for text, rating in self.acknowledged.items() if text not in existing}
            response = client.request("DELETE", "/reviews", self.list_reviews(dict.fromkeys(existing)))
        else:
            ratings = {text: self.rng.randint(1, 5) for text in [*existing, f"added {self.rng.random()}"]}
            self.attempted = self.acknowledged | ratings
            response = client.request("POST", "/reviews", self.list_reviews(ratings))
        assert response.status == 200
        self.acknowledged = self.attempted
        self.has_written.set()


def repeat_until_disconnect(send_request, client):
    with suppress(ConnectionError, HTTPException):
        while True:
            send_request(client)


def send_read(client):
    assert client.summarize({"text": "good amp", "customer_id": "c0", "product_id": "amp"}).status == 200


def test_acknowledged_changes_survive_sigkill(start_server, trained, tmp_path):
    rng, store_path = random.Random(0), tmp_path / "store.sqlite"
    writers = [Writer(f"c{index}") for index in range(WRITER_COUNT)]
    history = [review for writer in writers for review in writer.list_reviews(writer.acknowledged)]
    history_path = write_jsonl(tmp_path / "history.jsonl", history)
    for _ in range(KILL_COUNT):
        process_id, client = start_server("serve", trained, "--history", history_path, "--store", store_path)
        with ThreadPoolExecutor(WRITER_COUNT + 1) as executor:
            senders = [send_read, *(writer.send_change for writer in writers)]
            futures = [executor.submit(repeat_until_disconnect, sender, client) for sender in senders]
            try:
                assert all(writer.has_written.wait(60) for writer in writers)
                time.sleep(rng.uniform(0, 0.3))
            finally:
                os.kill(process_id, signal.SIGKILL)
        assert [future.exception() for future in futures] == [None] * len(futures)

        # Recovered from a copy, so that the next server meets any hot journal itself.
        copy_directory = tmp_path / f"copy-{process_id}"
        copy_directory.mkdir()
        for path in tmp_path.glob("store.sqlite*"):
            (copy_directory / path.name).write_bytes(path.read_bytes())
        with closing(ReviewStore(copy_directory / store_path.name)) as store:
            table = store.load_table(read_table(history), rating_scale=5)
        for writer in writers:
            reviews = table.reviews_of("customer", writer.customer_id)
            recovered = {review["text"]: review["rating"] for review in reviews}
            assert recovered in (writer.acknowledged, writer.attempted)
            writer.acknowledged = writer.attempted = recovered
            writer.has_written.clear()


def test_sigterm_lets_a_request_in_progress_finish(start_server, trained):
    process_id, client = start_server("serve", trained)
    with closing(client.open_request(b'"good', content_length=10)) as connection:
        assert client.request("GET", "/health").status == 200
        os.kill(process_id, signal.SIGTERM)
        time.sleep(0.3)  # uvicorn polls for the signal every 0.1 s
        connection.send(b' amp"')
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("command", ["serve", "app"])
def test_host_other_than_loopback_needs_a_password(cli, command, tmp_path, monkeypatch):
    monkeypatch.delenv("HHRRS_PASSWORD", raising=False)
    assert "HHRRS_PASSWORD" in cli(command, tmp_path / "no-model", "--host", "0.0.0.0", fails=True).err


@pytest.mark.parametrize(("name", "value"), [("port", 65536), ("max_queue_size", 0)])
def test_option_out_of_range_is_named(cli, name, value):
    error = cli("serve", "no-model", f"--{name}", value, fails=True).err
    assert f"{name} must be" in error and f"got {value}" in error


def test_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "pip install '.[serve]'" in cli("serve", "no-model", fails=True).err


def test_idle_connections_beyond_the_descriptor_limit_do_not_stop_the_server(trained, tmp_path):
    script = "import resource, sys; from modeling_hhrrs.cli import main\n"
    script += "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "serve", trained, "--port", "0", "--store", tmp_path / "store.sqlite"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ExitStack() as stack:
        stack.callback(process.kill)
        assert "store.sqlite: new and empty." in next(line for line in process.stderr if line.startswith("Store"))
        client = Client(int(next(line for line in process.stderr if line.startswith("Serving")).rpartition(":")[2]))
        for _ in range(400):
            stack.enter_context(socket.create_connection(("127.0.0.1", client.port), timeout=TIMEOUT_SECONDS))
        assert client.request("POST", "/reviews", {"product_id": "amp", "text": "good amp"}).status == 200
        process.kill()
        assert process.stderr.read() == ""
