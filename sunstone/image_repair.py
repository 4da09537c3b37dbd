"""Repairs the JPEG and PNG defects that image viewers tolerate and Pillow rejects.

Pillow's `LOAD_TRUNCATED_IMAGES` is no substitute: it is process-wide, and decodes a file without pixel data as black.
"""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

JPEG_SIGNATURE = b"\xff\xd8\xff"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # excludes stuffed bytes, restart markers and fill bytes
_START_OF_SCAN = 0xDA
_INTER_SCAN_MARKERS = {_START_OF_SCAN, 0xC4, 0xCC, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # tables, comments, APPn
_SCAN_COMPONENT_COUNTS = {8: 1, 10: 2, 12: 3, 14: 4}  # by the length of the scan header
_MAX_JPEG_ATTEMPTS = 3


def iter_repairs(file: BinaryIO) -> Iterator[BinaryIO]:
    """Yield repaired copies of a JPEG or PNG `file`, the most complete first. Yield nothing for other formats."""
    file.seek(0)
    signature = file.read(len(_PNG_SIGNATURE))
    if signature.startswith(JPEG_SIGNATURE):
        content = signature + file.read()
        # Trailing garbage can resemble a scan, so also try the preceding scans.
        for end in reversed(_find_jpeg_scan_ends(content)[-_MAX_JPEG_ATTEMPTS:]):
            yield io.BytesIO(content[:end] + _JPEG_END_MARKER)
    elif signature == _PNG_SIGNATURE:
        yield io.BytesIO(signature + _strip_png_metadata(file.read()))


def _find_jpeg_scan_ends(content: bytes) -> list[int]:
    """Return the end offset of each scan's data, up to the first marker that cannot precede another scan."""
    scan_ends: list[int] = []
    marker = _JPEG_MARKER.search(content, 2)
    while marker and (not scan_ends or marker[0][1] in _INTER_SCAN_MARKERS):
        start = marker.end()
        length = int.from_bytes(content[start : start + 2])
        is_scan = marker[0][1] == _START_OF_SCAN
        if is_scan and _SCAN_COMPONENT_COUNTS.get(length) != int.from_bytes(content[start + 2 : start + 3]):
            break
        marker = _JPEG_MARKER.search(content, start + length)
        if is_scan:
            scan_ends.append(marker.start() if marker else len(content))
    return scan_ends


def _strip_png_metadata(chunks: bytes) -> bytes:
    """Remove the ancillary chunks, except for transparency and EXIF."""
    stream = io.BytesIO(chunks)
    parts = []
    while header := stream.read(8):  # chunk layout: length, type, data, CRC
        data_and_crc = stream.read(int.from_bytes(header[:4]) + 4)
        if header[4:5].isupper() or header[4:] in (b"tRNS", b"eXIf"):  # an uppercase type marks a critical chunk
            parts += [header, data_and_crc]
    return b"".join(parts)
