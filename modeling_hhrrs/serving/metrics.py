"""Prometheus metrics. Labels hold route templates, never paths, so that no customer id is exposed."""

import time
from dataclasses import dataclass
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
_CLIENT_CLOSED_REQUEST = 499  # as in nginx


class ServerMetrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("hhrrs_requests", "Requests.", ["method", "route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "hhrrs_request_seconds", "Latency of 2xx responses.", ["route"], buckets=_SECONDS_BUCKETS, registry=registry
        )
        self.pending_reviews = Gauge("hhrrs_pending_reviews", "Reviews queued or being decoded.", registry=registry)
        self.batch_size = Histogram(
            "hhrrs_batch_size", "Reviews per batch.", buckets=[2**power for power in range(9)], registry=registry
        )
        self.model_seconds = Counter("hhrrs_model_seconds", "Time spent decoding batches.", registry=registry)

    def record_batch(self, size: int, seconds: float) -> None:
        self.batch_size.observe(size)
        self.model_seconds.inc(seconds)


@dataclass
class MetricsMiddleware:
    """Counts and times requests, including those that inner middleware rejects."""

    app: ASGIApp
    metrics: ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        status_code = _CLIENT_CLOSED_REQUEST
        start_time = time.perf_counter()

        async def record_status(message: Message) -> None:
            nonlocal status_code
            status_code = message.get("status", status_code)
            await send(message)

        await self.app(scope, receive, record_status)
        route = getattr(scope.get("route"), "path_format", "other")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self.metrics.requests.labels(method, route, status_code).inc()
        if 200 <= status_code < 300:
            self.metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)
