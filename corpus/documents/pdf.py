"""PDF pages, through PDFium."""

import re
from contextlib import closing
from pathlib import Path

import pypdfium2
from pypdfium2 import raw

from .model import Document, ExtractionError, Section

_HYPHENATION_MARK = re.compile("[\x02\ufffe]")  # PDFium's replacement for a hyphen at the end of a line
# A line break before a lowercase letter, or after a long line with no final punctuation, is only a line wrap.
_LINE_WRAP = re.compile(r" ?\n(?:(?=[a-zà-öø-ÿα-ωа-я])|(?<=[^\n]{50}[^\n.!?:]\n))")


def read_pdf(path: Path) -> Document:
    """Extract one section for each page."""
    sections = []
    scanned_pages = []
    with path.open("rb") as stream, closing(_open_pdf(stream)) as pdf:
        for number, page in enumerate(pdf, 1):
            with closing(page):
                text = page.get_textpage().get_text_range().replace("\r\n", "\n")
                if text.strip():
                    sections.append(Section(number, _LINE_WRAP.sub(" ", _HYPHENATION_MARK.sub("", text))))
                elif next(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]), None):
                    scanned_pages.append(number)
        page_count = len(pdf)
    if not sections:
        raise ExtractionError("scanned", "it has no text layer, and needs OCR")
    if not scanned_pages:
        return Document("page", sections)
    warning = f"has no text layer on {len(scanned_pages)} of {page_count} pages, first on page {scanned_pages[0]}"
    return Document("page", sections, warning)


def _open_pdf(stream: object) -> pypdfium2.PdfDocument:
    try:
        return pypdfium2.PdfDocument(stream)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ExtractionError("encrypted", "it needs a password") from error
        raise
