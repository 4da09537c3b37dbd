"""Spreadsheet rows, through calamine."""

from pathlib import Path

from python_calamine import CalamineWorkbook, PasswordError, SheetTypeEnum

from .model import Document, ExtractionError, Section


def read_workbook(path: Path) -> Document:
    """Extract one section for each non-empty row. A formula contributes its stored value."""
    try:
        with path.open("rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
    except PasswordError as error:
        raise ExtractionError("encrypted", "it needs a password") from error
    sections = []
    for metadata in workbook.sheets_metadata:
        if metadata.typ != SheetTypeEnum.WorkSheet:
            continue
        sheet = workbook.get_sheet_by_name(metadata.name)
        first_row, first_column = sheet.start or (0, 0)
        for number, values in enumerate(sheet.to_python(), first_row + 1):
            texts = enumerate(map(_format_value, values), first_column)
            if cells := {column: text for column, text in texts if text}:
                corners = dict.fromkeys(f"{format_column(column)}{number}" for column in (min(cells), max(cells)))
                sections.append(Section(number, " | ".join(cells.values()), metadata.name, ":".join(corners)))
    return Document("row", sections)


def format_column(index: int) -> str:
    """Convert a column index to its letters: 0 is A, and 26 is AA."""
    quotient, remainder = divmod(index, 26)
    return (format_column(quotient - 1) if quotient else "") + chr(ord("A") + remainder)


def _format_value(value: object) -> str:
    """Format a number with a spreadsheet's 15 significant digits, so that 1200.0 is `1200`."""
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()
