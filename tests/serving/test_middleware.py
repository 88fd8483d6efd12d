import base64
import re
from contextlib import closing

import pytest
from support.factories import PLANTED_SENTENCE
from support.serving import serve_in_thread, wait_until

from modeling_hhrrs import HHRRSPipeline
from modeling_hhrrs.serving import middleware

ROUTES = [
    *("GET /health", "GET /metrics", "GET /openapi.json", "GET /", "GET /page.js", "GET /page/settings"),
    *("POST /summarize", "POST /reviews", "DELETE /reviews", "DELETE /customers/ann", "POST /page/history"),
]


def create_basic_header(password):
    return {"Authorization": f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}


def test_every_route_requires_the_password(pipeline):
    with serve_in_thread(pipeline, password="sésame", include_page=True) as client:
        for route in ROUTES:
            for headers in {}, create_basic_header("wrong"), {"Authorization": "Basic ?="}:
                assert client.request(*route.split(), "amp", headers).status == 401
            assert client.request(*route.split(), "amp", create_basic_header("sésame")).status != 401


@pytest.mark.parametrize("headers", [{"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "null"}])
def test_every_route_rejects_foreign_host_and_origin_headers(client, headers):
    assert {client.request(*route.split(), "amp", headers).status for route in ROUTES} == {403}


def test_oversized_and_chunked_requests_are_rejected_before_their_body(client):
    assert client.summarize(b"", headers={"Content-Length": str(10**9)}).status == 413
    assert client.summarize(b"", headers={"Transfer-Encoding": "chunked"}).status == 411


def test_stalled_body_gets_408(client, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_TIMEOUT_SECONDS", 0.05)
    with closing(client.open_request(b'"inco', content_length=100)) as connection:
        assert connection.getresponse().status == 408


def test_bodies_beyond_the_buffer_get_503_until_it_is_freed(client, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BUFFERED_BYTES", 100)
    with closing(client.open_request(b" " * 96, content_length=99)):
        wait_until(lambda: client.summarize("good amp").status == 503)
        assert client.request("GET", "/health").status == 200
    wait_until(lambda: client.summarize("good amp").status == 200)


def test_unhandled_exception_is_logged_and_answered_without_its_message(client, monkeypatch, capfd):
    def raise_key_error(self, reviews):
        raise KeyError(reviews[0]["text"])

    monkeypatch.setattr(HHRRSPipeline, "__call__", raise_key_error)
    assert client.summarize(PLANTED_SENTENCE)[:2] == (500, {"error": "Internal error: KeyError."})
    log = capfd.readouterr().err
    assert re.search("raise_key_error.*KeyError", log, re.S) and PLANTED_SENTENCE not in log
