"""What extraction returns, and its limits."""

from typing import Literal, NamedTuple

type DocumentFormat = Literal["pdf", "docx", "pptx", "workbook", "html", "notebook"]
type FailureKind = Literal["scanned", "encrypted", "damaged", "too large", "timed out"]

_SUFFIXES: dict[DocumentFormat, tuple[str, ...]] = {
    "pdf": (".pdf",),
    "docx": (".docx", ".docm", ".dotx"),
    "pptx": (".pptx", ".pptm", ".ppsx"),
    "workbook": (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    "html": (".html", ".htm", ".xhtml"),
    "notebook": (".ipynb",),
}


class Limits(NamedTuple):
    """Limits for one document."""

    file_bytes: int = 500_000_000  # on disk, and for a ZIP container also after decompression
    characters: int = 20_000_000
    seconds: float = 60
    memory_bytes: int = 4_000_000_000  # enforced on Linux only


class Section(NamedTuple):
    """The text at one location of a document."""

    number: int  # from 1, counted in `Document.unit`
    text: str
    sheet: str = ""
    cell_range: str = ""  # as in B4:D4


class Document(NamedTuple):
    unit: str  # page, paragraph, slide, row, line or cell
    sections: list[Section]
    warning: str = ""  # describes a part that could not be extracted


class ExtractionError(ValueError):
    """A document whose text cannot be extracted."""

    def __init__(self, kind: FailureKind, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def detect_format(path: str) -> DocumentFormat | None:
    """Return the format that the suffix of `path` names, or None for any other file."""
    name = path.lower()
    return next((document_format for document_format, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)
