"""Documents of each format. The files are built here, with only the parts that matter."""

import base64
import io
import json
import os
import random
import signal
import threading
import zipfile
from contextlib import closing
from pathlib import Path

import docx
import pytest
from docx.oxml import parse_xml
from hypothesis import given
from hypothesis import strategies as st

from grt.corpus.documents import extractor
from grt.corpus.documents.model import ExtractionError, Limits
from grt.corpus.documents.workbook import format_column
from grt.corpus.search import Searcher, indexing
from grt.corpus.search.encoded_data import strip_encoded_chunks, strip_encoded_data

SENTENCE = "The lighthouse keeper feeds a tame seal."
FILLER = "Sales rose in each regional office."
SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONSHIPS = f"{SCHEMAS}/officeDocument/2006/relationships"
INLINE_IMAGE = "9 0 0 9 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
PASSWORD_TRAILER = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'0' * 64}> /U <{'0' * 64}> >>"


def create_pdf(*pages, trailer=""):
    """Create a PDF with a page for each list of lines. None is a page that has only an image."""
    page_references = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Count {len(pages)} /Kids [{page_references}] >>"]
    resources = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    for lines in pages:
        text = " ".join(f"({line}) '" for line in lines or [])
        content = f"BT /F 12 Tf 14 TL 72 720 Td {text} ET" if lines else INLINE_IMAGE
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF\n".encode()


def create_package(parts, relationships):
    """Create an Office file. `relationships` has the (type, target) pairs of each .rels part."""
    types = (
        f'<Types xmlns="{SCHEMAS}/package/2006/content-types"><Default Extension="xml" ContentType="text/xml"/></Types>'
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in ({"[Content_Types].xml": types} | parts).items():
            archive.writestr(name, content)
        for name, pairs in relationships.items():
            items = "".join(
                f'<Relationship Id="r{index}" Type="{RELATIONSHIPS}/{kind}" Target="{target}"/>'
                for index, (kind, target) in enumerate(pairs)
            )
            archive.writestr(
                name, f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{items}</Relationships>'
            )
    return buffer.getvalue()


def create_pptx(first_text, second_text, second_notes):
    """Create a presentation whose slides were reordered, so that their file names are not in order."""
    namespaces = f'xmlns="{SCHEMAS}/presentationml/2006/main" xmlns:a="{SCHEMAS}/drawingml/2006/main"'
    texts = {"ppt/slide2.xml": first_text, "ppt/slide1.xml": second_text, "ppt/notes.xml": second_notes}
    parts = {name: f"<sld {namespaces}><a:p><a:r><a:t>{text}</a:t></a:r></a:p></sld>" for name, text in texts.items()}
    slide_ids = '<sldIdLst><sldId id="256" r:id="r1"/><sldId id="257" r:id="r0"/></sldIdLst>'
    parts["ppt/main.xml"] = f'<presentation {namespaces} xmlns:r="{RELATIONSHIPS}">{slide_ids}</presentation>'
    relationships = {
        "_rels/.rels": [("officeDocument", "ppt/main.xml")],
        "ppt/_rels/main.xml.rels": [("slide", "slide1.xml"), ("slide", "slide2.xml")],
        "ppt/_rels/slide1.xml.rels": [("notesSlide", "notes.xml")],
    }
    return create_package(parts, relationships)


def create_xlsx(first_text, second_text):
    """Create sheets Costs and Plan, with a text in B3 and a number in D3."""
    namespaces = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{RELATIONSHIPS}"'
    sheets = '<sheet name="Costs" sheetId="1" r:id="r0"/><sheet name="Plan" sheetId="2" r:id="r1"/>'
    parts = {"xl/workbook.xml": f"<workbook {namespaces}><sheets>{sheets}</sheets></workbook>"}
    for index, text in enumerate([first_text, second_text]):
        row = f'<row r="3"><c r="B3" t="inlineStr"><is><t>{text}</t></is></c><c r="D3"><v>1200</v></c></row>'
        parts[f"xl/worksheets/{index}.xml"] = f"<worksheet {namespaces}><sheetData>{row}</sheetData></worksheet>"
    relationships = {
        "_rels/.rels": [("officeDocument", "xl/workbook.xml")],
        "xl/_rels/workbook.xml.rels": [("worksheet", "worksheets/0.xml"), ("worksheet", "worksheets/1.xml")],
    }
    return create_package(parts, relationships)


def save_docx(document):
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def create_docx(*paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    return save_docx(document)


def create_notebook(*cells):
    cell_objects = [{"cell_type": "code", "source": [source], "outputs": outputs} for source, *outputs in cells]
    return json.dumps({"nbformat": 4, "cells": cell_objects}, indent=1)


def create_base64(size):
    return base64.b64encode(random.Random(size).randbytes(size)).decode()


@pytest.mark.parametrize(
    ("name", "create_content", "expected", "location"),
    [
        ("a.pdf", lambda: create_pdf([FILLER], [SENTENCE]), {"page": 2, "end_page": 2}, "page 2"),
        ("download", lambda: create_pdf([FILLER], [SENTENCE]), {"page": 2}, "page 2"),
        ("a.DOCX", lambda: create_docx("word " * 199, "", SENTENCE), {"paragraph": 2}, "paragraph 2"),
        ("a.pptx", lambda: create_pptx(SENTENCE, FILLER, ""), {"slide": 1}, "slide 1"),
        ("notes.pptx", lambda: create_pptx(FILLER, "", SENTENCE), {"slide": 2}, "slide 2"),
        ("a.ipynb", lambda: create_notebook([FILLER], [""], [SENTENCE]), {"cell": 3}, "cell 3"),
        ("a.html", lambda: f"<script>{FILLER}</script>\n<p>\n{SENTENCE.replace('light', '<b>light</b>')}", {}, "3"),
        (
            "a.xlsx",
            lambda: create_xlsx(FILLER, SENTENCE),
            {"sheet": "Plan", "row": 3, "cell_range": "B3:D3", "text": f"{SENTENCE} | 1200"},
            "sheet Plan, B3:D3",
        ),
    ],
)
def test_hit_has_location_in_document(get_hits, run_search, write_files, name, create_content, expected, location):
    write_files({f"d/{name}": create_content(), "d/other.txt": FILLER})
    for path in ("d", f"d/{name}"):
        best = get_hits(path, "who feeds the seal")[0]
        assert best.items() >= ({"path": str(Path("d", name)), "text": SENTENCE} | expected).items()
    assert f"{name}:{location}: The lighthouse" in run_search("d", "who feeds the seal", "-k", "1")[1]


def get_texts(encoder, path):
    return [match.text for match in Searcher(encoder, path).search("word", 99)]


def test_docx_includes_tables_headers_and_insertions_but_not_deletions(bag_encoder, write_files):
    document = docx.Document()
    document.add_table(1, 1).cell(0, 0).text = "cell"
    document.sections[0].header.paragraphs[0].text = "header"
    runs = "<r><t>in</t></r><del><r><delText>old</delText></r></del><ins><r><t>sert</t><tab/><t>ed</t></r></ins>"
    document.element.body.append(parse_xml(f'<p xmlns="{SCHEMAS}/wordprocessingml/2006/main">{runs}</p>'))
    write_files({"a.docx": save_docx(document)})
    assert get_texts(bag_encoder, "a.docx") == ["cell\n\ninsert\ted\n\nheader"]


def test_pdf_joins_wrapped_lines_and_reports_scanned_pages(bag_encoder, write_files, caplog):
    write_files({"a.pdf": create_pdf(None, ["Title", "The light-", "house keeper", "feeds a tame seal."])})
    assert get_texts(bag_encoder, "a.pdf") == [f"Title\n{SENTENCE}"]
    assert "a.pdf has no text layer on 1 of 2 pages" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "<p>caf&eacute; €</p>".encode(),
        "<p>café €".encode("utf-16"),
        '<meta charset="iso-8859-1"><style>p {}</style><p>café €'.encode("cp1252"),
        ("<div>" * 5000 + "café<!-- comment --> €").encode(),
    ],
    ids=["entity", "byte-order mark", "declared charset", "unclosed tags"],
)
def test_html_is_decoded_as_by_a_browser(bag_encoder, write_files, content):
    write_files({"a.html": content})
    assert get_texts(bag_encoder, "a.html") == ["café €"]


def test_notebook_includes_text_outputs_only(bag_encoder, write_files):
    outputs = [
        {"output_type": "stream", "text": ["\x1b[31mloss\x1b[0m fell\n"]},
        {"output_type": "display_data", "data": {"image/png": create_base64(3000), "text/plain": "a figure"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "x", "traceback": []},
    ]
    write_files({"a.ipynb": create_notebook(["train()", *outputs])})
    assert get_texts(bag_encoder, "a.ipynb") == ["train()\n\nloss fell\n\na figure\n\nKeyError: x"]


def test_reports_each_failed_document_and_searches_the_rest(run_search, write_files, monkeypatch):
    monkeypatch.setattr(extractor, "LIMITS", Limits(file_bytes=100_000, characters=1000))
    encrypted_package = b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le")
    failures = {
        "scan.pdf": (create_pdf(None), "scanned"),
        "password.pdf": (create_pdf([FILLER], trailer=PASSWORD_TRAILER), "encrypted"),
        "password.docx": (encrypted_package, "encrypted"),
        "password.xlsx": (encrypted_package, "encrypted"),
        "truncated.pdf": (create_pdf([FILLER])[:40], "damaged"),
        "truncated.pptx": (create_pptx("a", "b", "c")[:300], "damaged"),
        "truncated.ipynb": ('{"cells": [', "damaged"),
        "expands.xlsx": (create_xlsx(" " * 200_000, ""), "too large"),
        "large.html": (" " * 100_001, "too large"),
        "long.html": ("word " * 300, "too large"),
    }
    write_files({f"d/{name}": content for name, (content, _) in failures.items()})
    write_files({"d/valid.pdf": create_pdf([SENTENCE])})
    for _ in range(2):
        status, output, errors = run_search("d", "seal")
        assert status == 0 and SENTENCE in output and len(output.splitlines()) == 1
        assert all(f"{name}: {kind} (" in errors for name, (_, kind) in failures.items()), errors
        assert "skipped 10 files: 3 too large, 3 encrypted, 3 damaged, 1 scanned" in errors


@pytest.mark.skipif(os.name != "posix", reason="needs a FIFO and signals")
@pytest.mark.parametrize("kind", ["timed out", "damaged"])
def test_extraction_continues_after_hang_or_crash(write_files, monkeypatch, kind):
    monkeypatch.setattr(extractor, "LIMITS", Limits(seconds=0.2 if kind == "timed out" else 60))
    os.mkfifo("blocks.html")  # opening it never returns
    write_files({"a.html": SENTENCE})
    with closing(extractor.Extractor()) as instance:
        if kind == "damaged":
            threading.Timer(0.2, instance._start_worker().send_signal, [signal.SIGKILL]).start()
        with pytest.raises(ExtractionError) as error:
            instance.extract("blocks.html", "html", "utf-8")
        assert error.value.kind == kind
        monkeypatch.setattr(extractor, "LIMITS", Limits())
        assert instance.extract("a.html", "html", "utf-8").sections[0].text == SENTENCE


def test_unchanged_documents_are_extracted_once(bag_encoder, write_files, monkeypatch):
    monkeypatch.setattr(indexing, "_is_mtime_stable", lambda _: True)
    extracted_names = []
    extract = extractor.Extractor.extract

    def record_extraction(self, path, *arguments):
        extracted_names.append(Path(path).name)
        return extract(self, path, *arguments)

    monkeypatch.setattr(extractor.Extractor, "extract", record_extraction)
    write_files({"d/a.pdf": create_pdf([SENTENCE]), "d/scan.pdf": create_pdf(None)})
    for number, options in enumerate([{}, {"exclude": "*.pdf"}, {}]):
        write_files({"d/note.txt": f"edit {number}"})
        Searcher(bag_encoder, "d", **options).search("seal")
    assert Searcher(bag_encoder, "d/a.pdf", "d/note.txt").search("seal", 1, 1)[0].text == SENTENCE
    assert extracted_names == ["a.pdf", "scan.pdf"]


def test_column_letters():
    assert list(map(format_column, [0, 25, 26, 701, 702, 16383])) == ["A", "Z", "AA", "ZZ", "AAA", "XFD"]


def test_inline_image_does_not_outrank_text(get_hits, write_files):
    image = "+AWS/".join(create_base64(size) for size in range(30, 3000, 30))
    write_files({"d/a.md": f"A chart\n\n![](data:image/png;base64,{image})\n\nThe end", "d/b.md": "We moved to AWS."})
    first, second = get_hits("d", "AWS")
    assert first["text"] == "We moved to AWS."
    assert (second["text"], second["end_line"]) == ("A chart\n\n![](data:image/png;base64,)\n\nThe end", 5)


ENCODERS = [base64.b64encode, base64.urlsafe_b64encode, base64.b32encode, base64.b16encode]


@given(st.integers(60, 3000), st.sampled_from(ENCODERS), st.integers(1, 700))
def test_encoded_runs_are_removed_at_any_chunk_size(size, encode, chunk_size):
    text = f"before {encode(random.Random(size).randbytes(size)).decode()}\nafter"
    chunks = [text[start : start + chunk_size] for start in range(0, len(text), chunk_size)]
    assert "".join(strip_encoded_chunks(chunks)) == "before \nafter"


def test_wrapped_base64_is_removed_and_keeps_line_numbers():
    wrapped = base64.encodebytes(random.Random(0).randbytes(600)).decode()
    assert strip_encoded_data(wrapped + "Conclusion") == "\n" * wrapped.count("\n") + "Conclusion"


@pytest.mark.parametrize(
    "text",
    [
        "src/main/java/com/example/billing/v2/InvoiceReconciliationService2Test",
        "AbstractSingletonProxyFactoryBeanPostProcessorConfigurationAdapter",
        "MAX_CONCURRENT_UPLOAD_RETRIES_PER_STORAGE_BUCKET_BEFORE_BACKOFF=12",
        "sha256=" + "403450e234d65943a7dcf7e05a771ce3" * 2,
        "https://example.com/org/project/blob/dcb167e8f50e6273d4cfdfc4cab8fc5aa4c958bf/spec.py",
        "-" * 80,
    ],
)
def test_long_paths_identifiers_and_hashes_are_text(text):
    assert strip_encoded_data(text) == text
