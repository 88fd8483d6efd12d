"""Bounds the number of open connections, so that idle ones cannot exhaust the process's file descriptors."""

import asyncio
import sys
from collections import OrderedDict
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_CONNECTION_COUNT = 4096
_SHUTDOWN_TIMEOUT_SECONDS = 30


def create_server(app: ASGIApp) -> uvicorn.Server:
    """A server that, at its limit of connections, closes the one that has been idle for the longest time."""
    max_connection_count = min(_raise_descriptor_limit(2 * _MAX_CONNECTION_COUNT) // 2, _MAX_CONNECTION_COUNT)
    connections: OrderedDict[H11Protocol, None] = OrderedDict()  # the least recently active first

    class BoundedProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            connections[self] = None
            if len(connections) > max_connection_count:
                # If every other connection has a request in progress, this is the new one.
                oldest = next(other for other in connections if other.cycle is None or other.cycle.response_complete)
                del connections[oldest]
                oldest.transport.abort()

        def data_received(self, data: bytes) -> None:
            if self in connections:
                connections.move_to_end(self)
            super().data_received(data)

        def connection_lost(self, exc: Exception | None) -> None:
            connections.pop(self, None)
            super().connection_lost(exc)

    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        ws="none",
        # asyncio accepts this many in each iteration of its loop, and closing one takes it three iterations.
        backlog=max_connection_count // 4,
        log_level="warning",
        access_log=False,  # it would hold the ids of DELETE /customers/{id}
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _raise_descriptor_limit(requested_limit: int) -> int:
    """Raises the soft limit on open files towards `requested_limit`, and returns how many of those are allowed."""
    if sys.platform == "win32":
        return requested_limit
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < requested_limit:  # RLIM_INFINITY is negative on Linux
        with suppress(ValueError, OSError):
            new_limit = requested_limit if hard_limit < 0 else min(requested_limit, hard_limit)
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
            return new_limit
        return soft_limit
    return requested_limit
