"""Word paragraphs and PowerPoint slides, through python-docx's package reader and lxml.

Both formats are Open Packaging Conventions containers. python-pptx is not used, because it requires Pillow. Elements
are matched in any namespace, which covers Transitional and Strict files.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docx.opc.package import OpcPackage
from lxml import etree

from .model import Document, ExtractionError, Section

# Tracked deletions, the source of a tracked move, the second copy of a text box, and paragraph properties (tab stops).
_EXCLUDED_TAGS = ("{*}del", "{*}moveFrom", "{*}Fallback", "{*}pPr")
_CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_WORD_ANNEXES = ("footnotes", "endnotes", "comments", "header", "footer", "diagramData", "chart")
_SLIDE_ANNEXES = ("diagramData", "chart", "notesSlide")


def read_docx(path: Path) -> Document:
    """Extract the non-empty paragraphs of the body, then those of notes, comments, headers and footers."""
    main_part = _open_main_part(path)
    annexes = dict.fromkeys(_iter_annex_paragraphs(main_part, _WORD_ANNEXES))  # headers repeat for each section
    paragraphs = [*_iter_paragraphs(main_part), *annexes]
    if not paragraphs and any(_iter_related_parts(main_part, "image")):
        raise ExtractionError("scanned", "it has only images, and needs OCR")
    return Document("paragraph", [Section(number, text) for number, text in enumerate(paragraphs, 1)])


def read_pptx(path: Path) -> Document:
    """Extract one section for each slide, with its speaker notes, in presentation order."""
    main_part = _open_main_part(path)
    slide_list = _parse_part(main_part).find("{*}sldIdLst")
    sections = []
    has_images = False
    for number, slide_id in enumerate(() if slide_list is None else slide_list, 1):
        relationship_id = next(value for name, value in slide_id.items() if name.endswith("}id"))
        slide = main_part.rels[relationship_id].target_part
        has_images = has_images or any(_iter_related_parts(slide, "image"))
        if text := "\n".join([*_iter_paragraphs(slide), *_iter_annex_paragraphs(slide, _SLIDE_ANNEXES)]):
            sections.append(Section(number, text))
    if not sections and has_images:
        raise ExtractionError("scanned", "it has only images, and needs OCR")
    return Document("slide", sections)


def _open_main_part(path: Path) -> Any:
    with path.open("rb") as stream:
        (main_part,) = _iter_related_parts(OpcPackage.open(stream), "officeDocument")
    return main_part


def _parse_part(part: Any) -> Any:
    return etree.fromstring(part.blob, etree.XMLParser(resolve_entities=False))


def _iter_related_parts(source: Any, relationship_type: str) -> Iterator[Any]:
    for relationship in source.rels.values():
        if not relationship.is_external and relationship.reltype.endswith(f"/{relationship_type}"):
            yield relationship.target_part


def _iter_annex_paragraphs(part: Any, relationship_types: tuple[str, ...]) -> Iterator[str]:
    for relationship_type in relationship_types:
        for annex in _iter_related_parts(part, relationship_type):
            yield from _iter_paragraphs(annex)


def _iter_paragraphs(part: Any) -> Iterator[str]:
    """Yield the text of each non-empty paragraph, including those in tables, groups and text boxes."""
    root = _parse_part(part)
    etree.strip_elements(root, *_EXCLUDED_TAGS)
    for field in root.findall(".//{*}fld[@type='slidenum']"):
        field.clear()
    # A text box nests paragraphs in a paragraph, so each run belongs to its nearest paragraph.
    runs: dict[Any, list[str]] = {paragraph: [] for paragraph in root.iter("{*}p")}
    for element in root.iter("{*}t", *(f"{{*}}{name}" for name in _CHARACTERS)):
        if (paragraph := next(element.iterancestors("{*}p"), None)) is not None:
            runs[paragraph].append(_CHARACTERS.get(element.tag.rpartition("}")[2]) or element.text or "")
    return filter(None, ("".join(texts).strip() for texts in runs.values()))
