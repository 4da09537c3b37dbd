"""Lists photo files, and decodes them as an image viewer displays them."""

import base64
import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from pillow_heif import register_heif_opener

from .image_repair import JPEG_SIGNATURE, iter_repairs

register_heif_opener()

MAX_PIXELS = 120_000_000
MAX_JPEG_PIXELS = 300_000_000  # higher, because a JPEG can be decoded at 1/8 scale
MAX_ASPECT_RATIO = 100
# An allow-list: Pillow's other formats are not used for photos, and EPS runs an external program.
_OTHER_FORMATS = ["PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM"]
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"}
_SUFFIXES |= {".tif", ".tiff", ".bmp", ".gif", ".jp2", ".ppm", ".pgm"}
_DECODE_ERRORS = (OSError, ValueError, SyntaxError)
_PILLOW_LIMIT_LOCK = threading.Lock()
# Thumbnail, trash and snapshot directories of Synology, QNAP, Windows, macOS, Linux and photo applications.
_SYSTEM_DIRECTORY_PATTERNS = [
    "@eaDir",
    "#recycle",
    "#snapshot",
    "@Recycle",
    "@Recently-Snapshot",
    "@__thumb",
    "$RECYCLE.BIN",
]
_SYSTEM_DIRECTORY_PATTERNS += [
    "RECYCLER",
    "System Volume Information",
    "__MACOSX",
    "Network Trash Folder",
    "lost+found",
]
_SYSTEM_DIRECTORY_PATTERNS += ["*.lrdata", "*.photoslibrary/resources", "iPod Photo Cache"]


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _is_excluded(directory: Path) -> bool:
    return directory.name.startswith(".") or any(
        directory.match(name, case_sensitive=False) for name in _SYSTEM_DIRECTORY_PATTERNS
    )


def list_files(directory: Path, on_error: Callable[[OSError], None]) -> list[Path]:
    """List the files under `directory`, relative and sorted. Skip hidden names, and system or linked directories."""
    files = []
    for parent, directories, names in os.walk(directory, onerror=on_error):
        directories[:] = [name for name in directories if not _is_excluded(Path(parent, name))]
        relative = Path(parent).relative_to(directory)
        files += [relative / name for name in names if not name.startswith(".")]
    return sorted(files)


def open_photo(path: str | Path, longest_edge: int = 2048) -> Image.Image:
    """Decode a photo to upright sRGB, at most `longest_edge` pixels a side. Raise ValueError for an invalid file."""
    try:
        with Path(path).open("rb") as file:
            photo = _decode_with_repairs(file, longest_edge)
    except Image.DecompressionBombError:
        raise ValueError(
            f"{path}: exceeds the limit of {MAX_PIXELS:,} pixels ({MAX_JPEG_PIXELS:,} for a JPEG)"
        ) from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path}: not an image in a known format") from None
    except Exception as error:  # decoders raise many exception types on corrupt data
        raise ValueError(f"{path}: {error}") from error
    photo.thumbnail((longest_edge, longest_edge))
    return photo


class _TolerantJpegFile(JpegImageFile):
    def _open(self) -> None:
        self.info["dpi"] = (72, 72)  # otherwise Pillow reads it from EXIF, and fails on a malformed tag
        super()._open()


def _read_header(file: BinaryIO) -> Image.Image:
    """Open `file` without decoding it. Raise Pillow's global pixel limit meanwhile: it assumes full-size decoding."""
    is_jpeg = file.read(len(JPEG_SIGNATURE)) == JPEG_SIGNATURE
    file.seek(0)
    with _PILLOW_LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS
        try:
            return _TolerantJpegFile(file) if is_jpeg else Image.open(file, formats=_OTHER_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _decode(file: BinaryIO, longest_edge: int) -> Image.Image:
    with _read_header(file) as image:
        width, height = image.size
        if width * height > (MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_PIXELS):
            raise Image.DecompressionBombError
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"at {width} x {height}, one side is over {MAX_ASPECT_RATIO} times the other")
        image.draft(None, (longest_edge // 2, longest_edge // 2))
        return convert_to_srgb(image)


def _decode_with_repairs(file: BinaryIO, longest_edge: int) -> Image.Image:
    try:
        return _decode(file, longest_edge)
    except _DECODE_ERRORS:
        for repaired in iter_repairs(file):
            with suppress(*_DECODE_ERRORS):
                return _decode(repaired, longest_edge)
        raise


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Return a copy rotated by its EXIF orientation. Other tags are dropped: Pillow cannot rewrite malformed ones."""
    copy = image.copy()
    copy.info = {key: value for key, value in image.info.items() if key in ("icc_profile", "transparency")}
    with suppress(Exception):  # viewers ignore an unreadable EXIF block
        copy.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(copy, in_place=True)
    return copy


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return a new RGB image with the EXIF orientation and ICC profile applied, composited on white."""
    image = _apply_exif_orientation(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these, not scale them
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white_level = (
            65535
            if image.mode.startswith("I;16")
            else next((level for level in (1, 255) if values.max() <= level), 65535)
        )
        image = Image.fromarray((values * (255 / white_level)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore an invalid profile
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info = {}
    return image


def create_thumbnail_uri(path: Path, longest_edge: int = 480) -> str:
    encoded = io.BytesIO()
    open_photo(path, longest_edge).save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
