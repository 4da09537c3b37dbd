"""Partitioning of a batch of texts into chunks for the threads."""

from collections.abc import Iterator

# Chunk sizes in characters: the minimum, the minimum near the end of a long batch, and the maximum.
_MIN_CHUNK_SIZE = 400
_TAIL_CHUNK_SIZE = 1200
_MAX_CHUNK_SIZE = 6_000


def partition_texts(texts: list[str], thread_count: int) -> Iterator[slice]:
    """Yield consecutive chunks, sized so that all threads finish together.

    A small batch gives one chunk for each thread. A large batch gives chunks that shrink toward its end.
    """
    remaining_size = sum(map(len, texts)) + len(texts)
    min_size = min(max(remaining_size / thread_count, _MIN_CHUNK_SIZE), _TAIL_CHUNK_SIZE)
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text) + 1
        is_balanced = size >= min_size and size * (2 * thread_count - 1) >= remaining_size
        if is_balanced or size >= _MAX_CHUNK_SIZE or size == remaining_size:
            yield slice(start, end)
            remaining_size -= size
            start = end
            size = 0
