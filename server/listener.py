"""The listening socket, and the uvicorn server's configuration and lifetime."""

import ipaddress
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from .connections import ConnectionLimiter
from .limits import Limits

_SHUTDOWN_TIMEOUT = 60
_RESERVED_FILE_DESCRIPTORS = 128  # for the model's files, and for connections that are being rejected


class NonLoopbackAddressError(ValueError):
    """The host resolves to an address that other machines can reach."""


def create_listener(host: str, port: int, loopback_only: bool) -> socket.socket:
    """Bind a listening socket. `host` is resolved once, so the address that is checked is the one that is bound."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda info: info[0])
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise NonLoopbackAddressError(f"host {host!r} is reachable from other machines")
        listener = socket.create_server(address, family=family, backlog=Limits.max_connections)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Without TCP_NODELAY, a response's body can wait 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _raise_file_limit(connection_count: int) -> int:
    """Raise the soft limit on open files, often 256 or 1,024, and return how many of the connections it allows."""
    if sys.platform == "win32":
        return connection_count
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    file_count = min(connection_count + _RESERVED_FILE_DESCRIPTORS, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, file_count), hard_limit))
    return file_count - _RESERVED_FILE_DESCRIPTORS


def create_server(app: ASGIApp, limits: Limits | None = None) -> uvicorn.Server:
    """Configure uvicorn with the connection limits and timeouts of `limits`."""
    limits = limits or Limits()
    limiter = ConnectionLimiter(app, replace(limits, max_connections=_raise_file_limit(limits.max_connections)))
    protocol_factory: Any = limiter.create_protocol
    config = uvicorn.Config(
        limiter,
        http=protocol_factory,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # uvicorn logs a warning for each request with an Upgrade header
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=limits.max_connections,
        timeout_keep_alive=int(limits.keep_alive_timeout) + 1,  # the limiter's timer expires first
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
    )
    return uvicorn.Server(config)


def run_server(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in progress."""
    server = create_server(app)
    # uvicorn raises the signal again after it stops. With this handler, the process then exits with status 0.
    previous_handler = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        on_ready()
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
