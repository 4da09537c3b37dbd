"""Resource limits and timeouts, and the counters that enforce the shared limits."""

from dataclasses import dataclass

from .errors import APIError

# With less free buffer space than this, typical requests are rejected, so the server reports overload.
_MIN_FREE_BYTES = 64 << 10


@dataclass(frozen=True)
class Limits:
    """Per-request and server-wide limits. Timeouts are in seconds."""

    max_body_bytes: int = 8 << 20
    max_request_texts: int = 2048  # OpenAI's limit, which its clients observe
    max_tokenize_characters: int = 500_000
    max_pending_bytes: int = 32 << 20  # of request bodies, from their arrival until the response starts
    max_pending_texts: int = 32_768  # from validation until the response is written
    max_connections: int = 8192
    header_timeout: float = 30
    body_timeout: float = 60
    write_timeout: float = 30
    keep_alive_timeout: float = 75  # longer than that of clients and proxies, so that they close first


class Capacity:
    """The remaining server-wide budget for request bodies and texts."""

    def __init__(self, limits: Limits) -> None:
        self.free_bytes = limits.max_pending_bytes
        self.free_texts = limits.max_pending_texts

    @property
    def is_exhausted(self) -> bool:
        return self.free_bytes < _MIN_FREE_BYTES or self.free_texts == 0


class Reservation:
    """The part of a `Capacity` that one request holds."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._byte_count = 0
        self._text_count = 0

    def check_available(self, byte_count: int = 0, text_count: int = 0) -> None:
        """Raise a 429 error if the capacity cannot cover the counts."""
        if byte_count > self._capacity.free_bytes or text_count > self._capacity.free_texts:
            raise APIError(429, "the server's request queue is full: retry shortly")

    def acquire(self, byte_count: int = 0, text_count: int = 0) -> None:
        self.check_available(byte_count, text_count)
        self._capacity.free_bytes -= byte_count
        self._capacity.free_texts -= text_count
        self._byte_count += byte_count
        self._text_count += text_count

    def release_bytes(self) -> None:
        self._capacity.free_bytes += self._byte_count
        self._byte_count = 0

    def release_texts(self) -> None:
        self._capacity.free_texts += self._text_count
        self._text_count = 0
