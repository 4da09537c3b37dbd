"""What the routes of both protocols share: input limits, encoding, and the serialization of vectors."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import numpy as np
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from ..corpus.encoders import TextEncoder
from .batching import Batcher, EncodeOptions
from .errors import APIError, InvalidInputError
from .limits import Capacity, Limits

TRUNCATION_HEADER = "X-Truncated-Inputs"
_ROWS_PER_CHUNK = 64  # a response with more rows is streamed, at the rate at which the client reads


class Embeddings(NamedTuple):
    vectors: np.ndarray
    token_counts: np.ndarray  # before truncation
    is_truncated: np.ndarray

    def to_response(self, prefix: bytes, format_row: Callable[[int], Any], suffix: bytes) -> Response:
        """Serialize `format_row(index)` for each row, separated by commas, between `prefix` and `suffix`."""
        row_count = len(self.vectors)
        headers = {TRUNCATION_HEADER: str(np.count_nonzero(self.is_truncated))}

        def serialize_chunk(start: int) -> bytes:
            end = min(row_count, start + _ROWS_PER_CHUNK)
            rows = to_json([format_row(index) for index in range(start, end)])[1:-1]
            return (b"," if start else prefix) + rows + (suffix if end == row_count else b"")

        async def iter_chunks() -> AsyncIterator[bytes]:
            for start in range(0, row_count, _ROWS_PER_CHUNK):
                yield serialize_chunk(start)
                await asyncio.sleep(0)

        if row_count <= _ROWS_PER_CHUNK:
            return Response(serialize_chunk(0), headers=headers, media_type="application/json")
        return StreamingResponse(iter_chunks(), headers=headers, media_type="application/json")


class EmbeddingService:
    """One model, with its queue and limits."""

    def __init__(self, encoder: TextEncoder, model_name: str, limits: Limits) -> None:
        self.encoder = encoder
        self.model_name = model_name
        self.limits = limits
        self.capacity = Capacity(limits)
        self._batcher = Batcher(encoder)

    def admit_inputs(self, request: Request, input_count: int) -> None:
        """Check the per-request limit, and reserve capacity until the response is written."""
        if input_count > self.limits.max_request_texts:
            message = (
                f"the request has {input_count:,} inputs, and the limit is {self.limits.max_request_texts:,} texts"
            )
            raise APIError(413, message, tei_type="Validation")
        request.state.reservation.acquire(text_count=input_count)

    def check_prompt_name(self, prompt_name: str | None) -> None:
        if prompt_name is not None and prompt_name not in self.encoder.prompts:
            message = f"prompt_name must be one of the model's prompts: {list(self.encoder.prompts)}"
            raise InvalidInputError(message, "prompt_name")

    async def embed_texts(self, texts: list[str], dimensions: int | None, options: EncodeOptions) -> Embeddings:
        """Encode admitted texts to little-endian float32 unit vectors."""
        self.check_prompt_name(options.prompt_name)
        if dimensions and dimensions > self.encoder.dimension:
            message = f"dimensions must be at most the model's {self.encoder.dimension}"
            raise InvalidInputError(message, "dimensions")
        vectors, token_counts = await self._batcher.encode(texts, options)
        if dimensions and dimensions < self.encoder.dimension:
            vectors = vectors[:, :dimensions]
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return Embeddings(vectors.astype("<f4", copy=False), token_counts, token_counts > self.encoder.max_seq_length)

    async def check_health(self) -> None:
        """Raise a 503 error if a small request would fail now."""
        if self.capacity.is_exhausted:
            raise APIError(503, "the server's request queue is full")
        if self._batcher.last_call_failed:  # the cause may have been that call's input, so probe the model
            try:
                await self._batcher.encode(["health check"], EncodeOptions())
            except APIError as error:
                raise APIError(503, str(error)) from None
