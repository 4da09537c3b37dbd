"""Caption file readers: the imagefolder `metadata.jsonl` or `metadata.csv`, and COCO JSON."""

import json
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..files.header import normalize_column_name
from ..files.tables import open_table

_FILE_COLUMNS = ("file_name", "image", "image_name", "image_path", "file", "path")
_TEXT_COLUMNS = ("captions", "caption", "text", "description")
_METADATA_FILES = ("metadata.jsonl", "metadata.csv")
_TEST_SPLITS = ("test", "testing")


class Caption(NamedTuple):
    photo: Path  # relative to the photo directory
    text: str
    is_test: bool


class _Entry(NamedTuple):
    name: str
    text: str
    split: str


def find_metadata_files(directory: Path, files: Sequence[Path]) -> list[Path]:
    return [directory / file for file in files if file.name.lower() in _METADATA_FILES]


def read_captions(
    sources: Sequence[Path],
    directory: Path,
    photos: Sequence[Path],
    warn: Callable[[str], None],
    column: str | None = None,
) -> list[Caption]:
    """Read the captions of `photos`, in file order. Captions of missing photos are skipped and passed to `warn`."""
    by_name = {_normalize_path(photo.as_posix()): photo for photo in photos}
    by_folded_name = defaultdict(list)
    for name, photo in by_name.items():
        by_folded_name[name.casefold()].append(photo)

    def find_photo(name: str) -> Path | None:
        name = _normalize_path(name).removeprefix(root_prefix)
        matches = by_folded_name.get(name.casefold(), [])
        return by_name.get(name) or (matches[0] if len(matches) == 1 else None)

    root_prefix = _normalize_path(directory.resolve().as_posix()) + "/"
    captions: list[Caption] = []
    for source in sources:
        source_directory = source.parent.resolve().as_posix()
        # In the imagefolder layout, each split is a subdirectory with its own metadata file.
        directory_split = source.parent.name if source.parent.resolve() != directory.resolve() else ""
        previous_count = len(captions)
        missing_names = dict[str, None]()
        for name, text, split in _read_coco_entries(source) or _iter_table_entries(source, column):
            if photo_path := find_photo(posixpath.join(source_directory, name)) or find_photo(name):
                is_test = (split or directory_split).casefold() in _TEST_SPLITS
                captions.append(Caption(photo_path, text.replace("\N{NO-BREAK SPACE}", " "), is_test))
            else:
                missing_names[name] = None
        missing_message = f"lists {len(missing_names):,} missing photos, such as {next(iter(missing_names), '')!r}"
        if len(captions) == previous_count:
            raise ValueError(
                f"{source} has no caption for any photo in {directory}"
                + f": it {missing_message}" * bool(missing_names)
            )
        if missing_names:
            warn(f"{source}, the captions file for {directory}, {missing_message}")
    return list(dict.fromkeys(captions))


def _normalize_path(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _iter_table_entries(source: Path, column: str | None) -> Iterator[_Entry]:
    table = open_table(
        source, expected_columns=[*_FILE_COLUMNS, *_TEXT_COLUMNS, "split", *([column] if column else [])]
    )
    numbered_columns = [name for name in table.columns if normalize_column_name(name).removeprefix("caption").isdigit()]
    if column:
        text_columns = [table.get_column(column)]
    else:
        text_columns = (
            numbered_columns
            if numbered_columns and not table.find_column(*_TEXT_COLUMNS)
            else [table.get_column(*_TEXT_COLUMNS)]
        )
    split_columns = [name] if (name := table.find_column("split")) else []
    for row in table.iter_lists(table.get_column(*_FILE_COLUMNS), *text_columns, *split_columns):
        texts = [text.strip() for cell in row.cells[1 : 1 + len(text_columns)] for text in cell if text.strip()]
        if texts and len(row.cells[0]) != 1:
            raise ValueError(f"{table.format_location(row)} must name exactly one photo")
        split = "".join(row.cells[-1]).strip() if split_columns else ""
        yield from (_Entry(row.cells[0][0].strip(), text, split) for text in texts)


def _read_coco_entries(source: Path) -> list[_Entry] | None:
    """Read a COCO captions file. Return None for other files: a `.json` may also be an array or JSON Lines."""
    if source.suffix.lower() != ".json":
        return None
    try:
        content = json.loads(source.read_bytes())
    except ValueError, RecursionError:  # the table reader reports the error with its line number
        return None
    if not isinstance(content, dict) or not {"images", "annotations"} & content.keys():
        return None
    try:
        names = {str(image["id"]): image["file_name"].strip() for image in content["images"]}
        annotations = (annotation for annotation in content["annotations"] if annotation["caption"] is not None)
        entries = [
            _Entry(names[str(annotation["image_id"])], annotation["caption"].strip(), "") for annotation in annotations
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{source} is not a COCO captions file: each of `images` needs id and file_name, and each of "
            f"`annotations` needs caption and a valid image_id ({type(error).__name__}: {error})"
        ) from None
    return [entry for entry in entries if entry.text]
