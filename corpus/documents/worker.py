"""The extraction process: it reads one JSON request a line, and writes one JSON response a line."""

import faulthandler
import json
import os
import sys
import zipfile
from pathlib import Path

from .model import Document, DocumentFormat, ExtractionError, Limits

_COMPOUND_FILE_MAGIC = b"\xd0\xcf\x11\xe0"  # Office wraps an encrypted package in a compound file
_ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")


def extract_document(path: Path, document_format: DocumentFormat, encoding: str, limits: Limits) -> Document:
    """Extract the text of `path` in this process, and check it against the size limits."""
    if (size := path.stat().st_size) > limits.file_bytes:
        raise ExtractionError("too large", f"it has {size:,} bytes, and the limit is {limits.file_bytes:,}")
    if document_format in ("docx", "pptx", "workbook"):
        _check_container(path, limits)
    document = _read_document(path, document_format, encoding)
    if (length := sum(len(section.text) for section in document.sections)) > limits.characters:
        raise ExtractionError("too large", f"it has {length:,} characters, and the limit is {limits.characters:,}")
    return document


def _check_container(path: Path, limits: Limits) -> None:
    with path.open("rb") as stream:
        if stream.read(len(_COMPOUND_FILE_MAGIC)) == _COMPOUND_FILE_MAGIC:
            if _ENCRYPTED_STREAM_NAME in stream.read():
                raise ExtractionError("encrypted", "it needs a password")
            return
        with zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > limits.file_bytes:
        raise ExtractionError("too large", f"it expands to {size:,} bytes, and the limit is {limits.file_bytes:,}")


def _read_document(path: Path, document_format: DocumentFormat, encoding: str) -> Document:
    match document_format:
        case "pdf":
            from .pdf import read_pdf

            return read_pdf(path)
        case "docx" | "pptx":
            from .office import read_docx, read_pptx

            return read_docx(path) if document_format == "docx" else read_pptx(path)
        case "workbook":
            from .workbook import read_workbook

            return read_workbook(path)
        case "html":
            from .webpage import read_html

            return read_html(path, encoding)
        case "notebook":
            from .notebook import read_notebook

            return read_notebook(path)


def _handle_request(path: str, document_format: DocumentFormat, encoding: str, limits: Limits) -> dict[str, object]:
    try:
        return {"document": extract_document(Path(path), document_format, encoding, limits)}
    except ExtractionError as error:
        return {"failure": (error.kind, str(error))}
    except MemoryError:
        return {"failure": ("too large", f"it needs more than {limits.memory_bytes:,} bytes of memory")}
    except ImportError as error:
        return {"import_error": str(error)}
    except Exception as error:  # the libraries raise arbitrary types for malformed files
        return {"failure": ("damaged", f"{type(error).__name__}: {error!s:.200}")}


def main() -> None:
    limits = Limits(*json.loads(sys.argv[1]))
    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if hard_limit == resource.RLIM_INFINITY or hard_limit > limits.memory_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (limits.memory_bytes, hard_limit))
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep any output of the libraries out of the responses
    print("ready", file=responses, flush=True)
    for request in sys.stdin:
        # This watchdog thread needs no GIL, so it also ends a hang in native code, even after the parent has died.
        faulthandler.dump_traceback_later(limits.seconds, exit=True)
        path, document_format, encoding = json.loads(request)
        response = _handle_request(path, document_format, encoding, limits)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    main()
