"""The subset of Xet's formats that is needed to reassemble an uploaded file."""

import struct

import numpy as np
import pyarrow

STORED, LZ4, GROUPED_LZ4 = range(3)
VERIFIED = 1 << 31
HAS_SHA256 = 1 << 30


def iter_chunks(xorb):
    """Yield a xorb's chunks. Each has a header of version (1 byte), stored size (3), scheme (1) and size (3)."""
    position = 0
    while position < len(xorb):
        first, second = struct.unpack_from("<II", xorb, position)
        stored_size = first >> 8
        scheme = second & 0xFF
        size = second >> 8
        chunk = xorb[position + 8 : position + 8 + stored_size]
        position += 8 + stored_size
        if scheme != STORED:
            chunk = pyarrow.decompress(chunk, size, "lz4", asbytes=True)
        if scheme == GROUPED_LZ4:  # byte 0 of every four, then byte 1...
            ungrouped = np.empty(size, np.uint8)
            ungrouped[np.argsort(np.arange(size) % 4, kind="stable")] = np.frombuffer(chunk, np.uint8)
            chunk = ungrouped.tobytes()
        yield chunk


def iter_files(shard, xorbs):
    """Yield a shard's files. It has 48-byte records: a header, then each file's header and chunk ranges."""
    records = struct.iter_unpack("<32s4I", shard[48 : len(shard) // 48 * 48])
    for digest, flags, count, _, _ in records:
        if digest == b"\xff" * 32:
            return
        ranges = [next(records) for _ in range(count)]
        yield b"".join(b"".join(xorbs[_format_hash(xorb)][start:end]) for xorb, _, _, start, end in ranges)
        for _ in range(count * bool(flags & VERIFIED) + bool(flags & HAS_SHA256)):
            next(records)


def _format_hash(digest):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))
