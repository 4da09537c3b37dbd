"""Dynamic batching: requests that arrive during an encoder call are merged into the next call."""

import asyncio
import logging
from collections import deque
from typing import Literal, NamedTuple

import numpy as np

from ..corpus.encoders import TextEncoder
from ..files.texts import iter_chunks
from .errors import APIError

# A large request is queued one chunk at a time, so a small one waits for tens of milliseconds and not for seconds.
MAX_BATCH_TEXTS = 256
MAX_BATCH_CHARACTERS = 64_000

type EncodeResult = tuple[np.ndarray, np.ndarray]  # vectors, and token counts before truncation


class EncodeOptions(NamedTuple):
    """Only chunks with equal options are merged."""

    prompt_name: str | None = None
    truncation_side: Literal["left", "right"] | None = None


class _PendingChunk(NamedTuple):
    texts: list[str]
    options: EncodeOptions
    result: asyncio.Future[EncodeResult]


class Batcher:
    """A FIFO queue in front of the encoder, which runs on one worker thread at a time."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self._queue: deque[_PendingChunk] = deque()
        self._worker: asyncio.Task[None] | None = None
        self.last_call_failed = False

    async def encode(self, texts: list[str], options: EncodeOptions) -> EncodeResult:
        """Return finite vectors, or raise `APIError`. Cancellation drops the texts that are still queued."""
        chunks = iter_chunks(texts, MAX_BATCH_TEXTS, MAX_BATCH_CHARACTERS, len)
        vectors, token_counts = zip(*[await self._enqueue_chunk(chunk, options) for chunk in chunks], strict=True)
        return np.concatenate(vectors), np.concatenate(token_counts)

    def _enqueue_chunk(self, texts: list[str], options: EncodeOptions) -> asyncio.Future[EncodeResult]:
        chunk = _PendingChunk(texts, options, asyncio.get_running_loop().create_future())
        self._queue.append(chunk)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        return chunk.result

    async def _process_queue(self) -> None:
        while self._queue:
            if batch := self._pop_batch():
                await self._run_batch(batch)

    def _pop_batch(self) -> list[_PendingChunk]:
        batch = []
        text_count = character_count = 0
        options = self._queue[0].options
        while self._queue and self._queue[0].options == options:
            chunk = self._queue.popleft()
            if chunk.result.cancelled():
                continue
            batch.append(chunk)
            text_count += len(chunk.texts)
            character_count += sum(map(len, chunk.texts))
            if text_count >= MAX_BATCH_TEXTS or character_count >= MAX_BATCH_CHARACTERS:
                break
        return batch

    def _call_encoder(self, texts: list[str], options: EncodeOptions) -> EncodeResult:
        vectors, token_counts = self._encoder.encode_with_counts(texts, **options._asdict())
        if not np.isfinite(vectors).all():  # JSON cannot represent NaN or infinity
            raise FloatingPointError
        return vectors, token_counts

    async def _run_batch(self, batch: list[_PendingChunk]) -> None:
        texts = [text for chunk in batch for text in chunk.texts]
        loop = asyncio.get_running_loop()
        try:
            vectors, token_counts = await loop.run_in_executor(None, self._call_encoder, texts, batch[0].options)
        except Exception as error:
            self.last_call_failed = True
            if len(batch) > 1:  # retry separately, so that one request's error does not fail the others
                for chunk in batch:
                    if not chunk.result.cancelled():
                        await self._run_batch([chunk])
            elif not batch[0].result.cancelled():
                batch[0].result.set_exception(_log_backend_error(error))
            return
        self.last_call_failed = False
        start = 0
        for chunk in batch:
            end = start + len(chunk.texts)
            if not chunk.result.cancelled():
                chunk.result.set_result((vectors[start:end], token_counts[start:end]))
            start = end


def _log_backend_error(error: Exception) -> APIError:
    """Log an encoder failure and return its `APIError`. The original message is omitted, as it may quote a text."""
    message = f"the model failed with {type(error).__name__}"
    if isinstance(error, FloatingPointError):
        message += ": it produced a vector with NaN or infinity, so its weights may be corrupt"
    logging.getLogger("grt").error(message)
    return APIError(500, message, tei_type="Backend")
