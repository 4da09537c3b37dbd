"""Reading a file of any kind as blocks of passages."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from ...files.decoding import NotTextError, decode_stream
from ...shared_grt import replace_surrogates
from ..documents.extractor import Extractor
from ..documents.model import DocumentFormat, ExtractionError, detect_format
from ..source import Corpus
from . import passages
from .encoded_data import strip_encoded_chunks, strip_encoded_data
from .passages import Block, group_passages, group_rows, split_each_section, split_joined_sections, split_stream
from .secret_files import is_secret_file
from .sources import ReadOptions, Source, is_markdown

_PDF_MAGIC = b"%PDF-"


def iter_table_blocks(path: str, options: ReadOptions) -> Iterator[Block]:
    """Validate the whole table, so that a bad row is reported before any row is embedded, and iterate its blocks."""
    corpus = Corpus(path, options.column, options.encoding)
    corpus.compute_stats()
    rows = ((number, text, {"columns": cells} if cells else {}) for number, text, cells in corpus.iter_records())
    return group_rows(rows, corpus.table.unit)


class FileReader:
    """Reads one file. After `iter_blocks`, the attributes describe it as those of `FileEntry` do."""

    def __init__(self, source: Source, extractor: Extractor) -> None:
        self._source = source
        self._extractor = extractor
        self.skip_kind = ""
        self.detail = ""
        self.is_secret = False

    def iter_blocks(self) -> Iterator[Block]:
        try:
            yield from self._read_file()
        except ExtractionError as error:
            self.skip_kind = error.kind
            self.detail = str(error)
        except NotTextError:
            if self._source.options.is_strict:
                raise
            self.skip_kind = "binary"
            self.detail = ""
        except (OSError, UnicodeError) as error:
            if self._source.options.is_strict:
                raise
            self.skip_kind = "unreadable"
            self.detail = getattr(error, "strerror", None) or str(error)

    def _read_file(self) -> Iterator[Block]:
        source = self._source
        with Path(source.path).open("rb") as stream:
            prefix = stream.read(1024)
            document_format = None if source.options.as_rows else detect_format(source.path)
            if prefix.startswith(_PDF_MAGIC):
                document_format = "pdf"
            if not prefix and not source.options.is_strict:
                return
            if document_format:
                yield from self._add_file_name(self._read_document(document_format))
            elif source.options.as_rows and (blocks := self._open_table(prefix)):
                yield from blocks
            else:
                stream.seek(0)
                with decode_stream(stream, source.display_path, source.options.encoding) as text_stream:
                    yield from self._add_file_name(self._read_text(text_stream))

    def _open_table(self, prefix: bytes) -> Iterator[Block] | None:
        """Return the table's blocks, or None if the file is no table and may be read as text."""
        source = self._source
        try:
            return iter_table_blocks(source.path, source.options)
        except ValueError as error:
            if source.options.is_strict:
                raise
            is_json_object = source.path.lower().endswith(".json") and b"[" not in prefix.partition(b"{")[0]
            if not is_json_object:  # such as package.json, which was never meant as a table
                self.detail = f"is searched as text, and not as a table: {error}"
            return None

    def _read_document(self, document_format: DocumentFormat) -> Iterator[Block]:
        unit, sections, self.detail = self._extractor.extract(
            self._source.path, document_format, self._source.options.encoding
        )
        sections = [section._replace(text=strip_encoded_data(self._repair_text(section.text))) for section in sections]
        if document_format == "workbook":
            rows = ((row.number, row.text, {"sheet": row.sheet, "cell_range": row.cell_range}) for row in sections)
            return group_rows(rows, unit)  # type: ignore[arg-type]
        split_sections = split_joined_sections if document_format in ("docx", "html") else split_each_section
        return group_passages(split_sections(sections, unit))

    def _read_text(self, stream: TextIO) -> Iterator[Block]:
        path = self._source.path
        read_chunk = partial(stream.read, passages.CHUNK_CHARACTERS)
        first_chunk = read_chunk()
        # A note that quotes a key is still searched: the key's body is base64, which is removed.
        self.is_secret = not is_markdown(path) and is_secret_file(path, first_chunk)
        if self.is_secret and not self._source.is_named:
            self.skip_kind = "secret"
            return iter(())
        chunks = map(self._repair_text, chain([first_chunk], iter(read_chunk, "")))
        return group_passages(split_stream(strip_encoded_chunks(chunks), is_markdown(path)))

    def _repair_text(self, text: str) -> str:
        """Replace undecodable bytes with U+FFFD, so that the rest of the document is searched."""
        if text.isascii() or (repaired_text := replace_surrogates(text)) == text:
            return text
        encoding = self._source.options.encoding.removesuffix("-sig")
        self.detail = f"has bytes that are not {encoding}, so some words cannot be found"
        return repaired_text

    def _add_file_name(self, blocks: Iterator[Block]) -> Iterator[Block]:
        if first_block := next(blocks, None):
            file_name = replace_surrogates(Path(self._source.path).stem)
            first_block.passages[0] = first_block.passages[0]._replace(file_name=file_name)
            yield first_block
            yield from blocks
