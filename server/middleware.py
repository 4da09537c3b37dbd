"""ASGI middleware that runs before a request's body is parsed: access control, then resource limits."""

import asyncio
import hmac
from collections.abc import Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import APIError
from .limits import Capacity, Limits, Reservation

HEALTH_PATHS = ("/health", "/ping", "/")
_DISCONNECT_WATCH_DELAY = 0.02  # in seconds; most requests finish sooner, and then need no watcher task


class AccessMiddleware:
    """Applies the key, host, size and load checks to every request except health checks.

    `allowed_hosts` prevents DNS rebinding: a web page cannot reach a keyless server through its own domain name.
    """

    def __init__(
        self, app: ASGIApp, limits: Limits, capacity: Capacity, api_key: str | None, allowed_hosts: Sequence[str] | None
    ) -> None:
        self._app = app
        self._api_key = api_key.encode() if api_key else None
        checked_app: ASGIApp = LoadSheddingMiddleware(app, limits, capacity)
        checked_app = RequestBodyLimitMiddleware(checked_app, limits.max_body_bytes)
        self._checked_app = TrustedHostMiddleware(checked_app, allowed_hosts, www_redirect=False)
        # Replacements for the plain-text responses of Starlette's two middlewares, by status.
        self._replacements = {
            400: (403, "the Host header is not a loopback name, so the server needs an API key"),
            413: (413, f"the body exceeds the limit of {limits.max_body_bytes:,} bytes"),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] in ("GET", "HEAD") and scope["path"] in HEALTH_PATHS):
            return await self._app(scope, receive, send)

        async def send_or_raise(message: Message) -> None:
            replacement = self._replacements.get(message.get("status", 0))
            if replacement and Headers(raw=message["headers"])["content-type"].startswith("text/plain"):
                raise APIError(*replacement)
            await send(message)

        try:
            self._check_api_key(scope)
            await self._checked_app(scope, receive, send_or_raise)
        except APIError as error:
            await error.to_response(scope["path"])(scope, receive, send)

    def _check_api_key(self, scope: Scope) -> None:
        if self._api_key:
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not (scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._api_key)):
                raise APIError(401, "the API key is missing or invalid: send it as `Authorization: Bearer KEY`")


class LoadSheddingMiddleware:
    """Buffers the body within `capacity`, and cancels the route if the client disconnects.

    Routes reserve their texts through `request.state.reservation`.
    """

    def __init__(self, app: ASGIApp, limits: Limits, capacity: Capacity) -> None:
        self._app = app
        self._limits = limits
        self._capacity = capacity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation = scope.setdefault("state", {})["reservation"] = Reservation(self._capacity)
        try:
            with suppress(ClientDisconnect):
                buffered = [await self._read_body(Request(scope, receive), reservation)]

                async def receive_buffered() -> Message:
                    return buffered.pop() if buffered else await receive()

                await self._run_until_disconnect(scope, receive, receive_buffered, send)
        finally:
            reservation.release_bytes()
            reservation.release_texts()

    async def _read_body(self, request: Request, reservation: Reservation) -> Message:
        declared_size = int(request.headers.get("content-length", 0))
        if declared_size <= self._limits.max_body_bytes:  # a larger body gets 413 from the first read
            reservation.check_available(byte_count=declared_size)
        body = bytearray()
        try:
            async with asyncio.timeout(self._limits.body_timeout):
                async for chunk in request.stream():
                    reservation.acquire(byte_count=len(chunk))
                    body += chunk
        except TimeoutError:
            raise APIError(408, f"the body did not arrive within {self._limits.body_timeout:g} seconds") from None
        return {"type": "http.request", "body": bytes(body)}

    async def _run_until_disconnect(self, scope: Scope, receive: Receive, app_receive: Receive, send: Send) -> None:
        watcher: asyncio.TimerHandle | asyncio.Task[None]

        async def expire_on_disconnect() -> None:
            await receive()  # after the body, the only message is http.disconnect
            deadline.reschedule(0)

        def start_watcher() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(expire_on_disconnect())

        async def send_response(message: Message) -> None:
            if message["type"] == "http.response.start":
                watcher.cancel()  # a streaming response detects a disconnect itself
                scope["state"]["reservation"].release_bytes()
            await send(message)

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.get_running_loop().call_later(_DISCONNECT_WATCH_DELAY, start_watcher)
                try:
                    await self._app(scope, app_receive, send_response)
                finally:
                    watcher.cancel()
