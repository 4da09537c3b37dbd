"""The limits on connections that uvicorn lacks: header and write timeouts, and eviction of idle connections."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.zttp_impl import ZttpProtocol

from .errors import APIError
from .limits import Limits


class ConnectionLimiter:
    """An ASGI wrapper that tracks which connections are idle. Pass `create_protocol` to uvicorn as `http`."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self.limits = limits
        self._open: set[_Connection] = set()
        self._idle_timers: dict[_Connection, asyncio.TimerHandle] = {}  # in insertion order: longest idle first

    def create_protocol(self, *, app_state: dict[str, Any], **options: Any) -> asyncio.Protocol:
        state = dict(app_state)  # uvicorn copies this into the scope of each request
        state["connection"] = connection = _Connection(self, app_state=state, **options)
        return connection

    def add_connection(self, connection: _Connection) -> None:
        if len(self._open) >= self.limits.max_connections and self._idle_timers:
            self._abort_connection(next(iter(self._idle_timers)))
        self._open.add(connection)
        self._start_idle_timer(connection, self.limits.header_timeout)

    def remove_connection(self, connection: _Connection) -> None:
        self._open.discard(connection)
        self._cancel_idle_timer(connection)

    def _abort_connection(self, connection: _Connection) -> None:
        self.remove_connection(connection)
        connection.transport.abort()  # close() would wait for a client that never reads

    def _start_idle_timer(self, connection: _Connection, timeout: float) -> None:
        """Abort the connection unless complete request headers arrive in time. Partial headers do not extend it."""
        self._cancel_idle_timer(connection)
        if connection in self._open:
            loop = asyncio.get_running_loop()
            self._idle_timers[connection] = loop.call_later(timeout, self._abort_connection, connection)

    def _cancel_idle_timer(self, connection: _Connection) -> None:
        if timer := self._idle_timers.pop(connection, None):
            timer.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"]["connection"]
        connection.request_count += 1
        self._cancel_idle_timer(connection)
        try:
            app = self._app
            if len(self._open) - len(self._idle_timers) > self.limits.max_connections:
                error = APIError(503, f"all {self.limits.max_connections:,} connections are busy: retry shortly")
                app = error.to_response(scope["path"])
            await app(scope, receive, send)
        finally:
            connection.request_count -= 1
            if not connection.request_count:
                self._start_idle_timer(connection, self.limits.keep_alive_timeout)


class _Connection(ZttpProtocol):
    """Unlike httptools, zttp parses the body of a request with `Upgrade: h2c`, which Java's HttpClient sends."""

    def __init__(self, limiter: ConnectionLimiter, **options: Any) -> None:
        super().__init__(**options)
        self.request_count = 0  # a pipelined request can start before the previous handler returns
        self._limiter = limiter
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._limiter.add_connection(self)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._limiter.remove_connection(self)
        self._cancel_write_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        loop = asyncio.get_running_loop()
        self._write_timer = loop.call_later(self._limiter.limits.write_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_write_timer()

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
