"""The visible text of HTML, through the standard library's parser, which reports source lines."""

import codecs
import re
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

from ...files.decoding import decode_stream
from .model import Document, Section

_INVISIBLE_TAGS = {"script", "style", "template", "noscript", "iframe"}
_INLINE_TAG_NAMES = """a abbr b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q s samp small span
strike strong sub sup time tt u var wbr"""
_INLINE_TAGS = frozenset(_INLINE_TAG_NAMES.split())
_DECLARED_CHARSET = re.compile(rb"""<(?:meta[^>]*charset|\?xml[^>]*encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_PRESCAN_BYTES = 4096
# The HTML standard's replacements for declared encodings. Real UTF-16 is identified by its byte-order mark.
_ENCODING_OVERRIDES = {"iso8859-1": "cp1252", "ascii": "cp1252", "utf-16": "utf-8"}


def read_html(path: Path, encoding: str) -> Document:
    """Extract one section for each block of text. `encoding` applies if the file declares none."""
    with path.open("rb") as stream:
        if declaration := _DECLARED_CHARSET.search(stream.read(_PRESCAN_BYTES)):
            with suppress(LookupError):
                encoding = codecs.lookup(declaration[1].decode()).name
                encoding = _ENCODING_OVERRIDES.get(encoding, encoding)
        stream.seek(0)
        with decode_stream(stream, path, encoding) as text_stream:
            return Document("line", extract_blocks(text_stream.read()))


def extract_blocks(markup: str) -> list[Section]:
    """Return each block of visible text in `markup`, with the line on which it starts."""
    collector = _TextCollector()
    collector.feed(markup)
    collector.close()
    collector.end_block()
    return collector.sections


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.sections: list[Section] = []
        self._fragments: list[str] = []
        self._first_line = 1
        self._invisible_tag = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _INVISIBLE_TAGS:
            self._invisible_tag = self._invisible_tag or tag
        self._handle_boundary(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag == self._invisible_tag:
            self._invisible_tag = ""
        self._handle_boundary(tag)

    def handle_data(self, data: str) -> None:
        if self._invisible_tag or not (self._fragments or data.strip()):
            return
        if not self._fragments:
            self._first_line = self.getpos()[0] + data.count("\n", 0, len(data) - len(data.lstrip()))
        self._fragments.append(data)

    def _handle_boundary(self, tag: str) -> None:
        if tag in ("td", "th"):  # the cells of a row form one block
            self.handle_data(" ")
        elif tag not in _INLINE_TAGS:
            self.end_block()

    def end_block(self) -> None:
        if self._fragments:
            self.sections.append(Section(self._first_line, " ".join("".join(self._fragments).split())))
            self._fragments.clear()
