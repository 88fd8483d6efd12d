"""ASGI middleware that applies to every route: access control, request limits, and errors that hold no user data."""

import asyncio
import base64
import ipaddress
import secrets
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..runtime.logging import log_message

MAX_REQUEST_BYTES = 1_000_000
MAX_BUFFERED_BYTES = 16 * MAX_REQUEST_BYTES  # of all requests in progress
BODY_TIMEOUT_SECONDS = 10.0


def create_error_response(status_code: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"error": message}, status_code, headers)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass
class AccessControlMiddleware:
    """Requires `password` or, without one, a loopback `Host`. Rejects cross-origin requests in both cases."""

    app: ASGIApp
    password: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None if scope["type"] == "lifespan" else self._get_rejection(Headers(scope=scope))
        await (rejection or self.app)(scope, receive, send)

    def _get_rejection(self, headers: Headers) -> JSONResponse | None:
        host = headers.get("host", "")
        if self.password:
            if not secrets.compare_digest(_parse_password(headers), self.password.encode()):
                challenge = {"WWW-Authenticate": 'Basic realm="hhrrs", charset="UTF-8"'}
                return create_error_response(401, "This server needs its password, with any user name.", challenge)
        elif not is_loopback(_parse_hostname(host)):  # DNS rebinding: any site can resolve its name to 127.0.0.1
            return create_error_response(403, "Without a password, the Host header must be a loopback address.")
        if headers.get("origin", f"//{host}").partition("//")[2] != host:
            return create_error_response(403, "Cross-origin requests are not allowed.")
        return None


def _parse_hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _parse_password(headers: Headers) -> bytes:
    try:
        return base64.b64decode(headers.get("authorization", "").removeprefix("Basic ")).partition(b":")[2]
    except ValueError:
        return b""


@dataclass
class RequestLimitMiddleware:
    """Buffers each body within the size and time limits, and cancels the route when its client disconnects."""

    app: ASGIApp
    buffered_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        body = bytearray()
        try:
            rejection = _check_content_length(Headers(scope=scope)) or await self._read_body(receive, body)
            if rejection is None:
                await self._run_until_disconnect(scope, receive, send, bytes(body))
            else:
                await rejection(scope, receive, send)
        except ConnectionAbortedError:
            pass
        finally:
            self.buffered_bytes -= len(body)

    async def _read_body(self, receive: Receive, body: bytearray) -> JSONResponse | None:
        """Appends the request's body to `body`, and returns the rejection where a limit is exceeded."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ConnectionAbortedError
                    chunk = message.get("body", b"")
                    if self.buffered_bytes + len(chunk) > MAX_BUFFERED_BYTES:
                        return create_error_response(503, "The request buffer is full.", {"Retry-After": "1"})
                    body += chunk
                    self.buffered_bytes += len(chunk)
                    if not message.get("more_body"):
                        return None
        except TimeoutError:
            reason = f"The body did not arrive within {BODY_TIMEOUT_SECONDS:g} s."
            return create_error_response(408, reason, {"Connection": "close"})

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, send: Send, body: bytes) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        # Every body is JSON, although `curl -d` labels it as a form. The Origin check is what prevents CSRF.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        route = asyncio.ensure_future(self.app(scope, messages.get, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, the only message is http.disconnect
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            disconnect.cancel()


def _check_content_length(headers: Headers) -> JSONResponse | None:
    if "transfer-encoding" in headers:
        return create_error_response(411, "The request must have a Content-Length header.")
    if (byte_count := int(headers.get("content-length", 0))) > MAX_REQUEST_BYTES:
        return create_error_response(413, f"Content-Length must be <= {MAX_REQUEST_BYTES}, got {byte_count}.")
    return None


@dataclass
class RedactedErrorMiddleware:
    """Answers 500 to an unhandled exception, and logs its traceback without its message, which may quote a review."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            frames = "".join(traceback.format_tb(error.__traceback__))
            log_message(f"Traceback (most recent call last):\n{frames}{type(error).__name__} (message redacted)")
            await create_error_response(500, f"Internal error: {type(error).__name__}.")(scope, receive, send)
