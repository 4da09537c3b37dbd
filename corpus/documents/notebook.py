"""Jupyter notebook cells. A notebook is JSON, in the nbformat 4 schema."""

import json
import re
from pathlib import Path
from typing import Any

from .model import Document, Section
from .webpage import extract_blocks

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def read_notebook(path: Path) -> Document:
    """Extract one section for each cell: its source and its text outputs, without images or metadata."""
    sections = []
    for number, cell in enumerate(json.loads(path.read_bytes())["cells"], 1):
        texts = ["".join(cell["source"]), *map(_get_output_text, cell.get("outputs", []))]
        sections.append(Section(number, "\n\n".join(filter(None, map(str.strip, texts)))))
    return Document("cell", sections)


def _get_output_text(output: dict[str, Any]) -> str:
    """Return an output's text. The schema stores a text as one string or as a list of lines."""
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    plain_text = "".join(output.get("text") or data.get("text/markdown") or data.get("text/plain") or "")
    if "text/html" in data and (not plain_text or plain_text.startswith("<")):  # only the repr of an HTML object
        return "\n".join(section.text for section in extract_blocks("".join(data["text/html"])))
    return _ANSI_ESCAPE.sub("", plain_text)
