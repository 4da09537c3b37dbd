"""Synchronizes a store with a photo directory. An interrupted run loses at most one batch."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..files.lock import lock_directory
from ..files.parameters import format_parameter
from ..sunstone_head import SunstoneConfig
from .backbone import (
    DEFAULT_BACKBONE,
    Backbone,
    create_default_config,
    parse_views,
    resolve_backbone_name,
    select_fastest_dtype,
)
from .captions import find_metadata_files, read_captions
from .photos import is_photo, list_files, open_photo
from .progress import log_message
from .store import Photo, Store


@dataclass(frozen=True)
class ReadOptions:
    """Options for state extraction. None selects the store's existing value or, for a new store, the default."""

    backbone: str | None = None
    layers: Sequence[str] | None = None
    processor: dict[str, Any] | None = None
    dtype: str | None = None
    device: str | None = None
    batch_size: int = 8
    captions: Path | None = None
    caption_column: str | None = None
    no_captions: bool = False
    max_pixels: int | None = None


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def extract(
    photos: str | Path, states: str | Path, options: ReadOptions | None = None, head: SunstoneConfig | None = None
) -> Store:
    """Extract the states of the captioned photos and their captions or, if there are no captions, of all photos."""
    with open_update(Path(photos), Path(states), options or ReadOptions(), head) as update:
        store = update.store
        unprocessed = update.list_unprocessed_photos()
        if update.has_captions:
            captioned_digests = store.get_captioned_digests()
            unprocessed = [photo for photo in unprocessed if photo.digest in captioned_digests]
        update.read_images(unprocessed)
        read_texts(store, update.backbone, (text for photo in store.list_captioned_photos() for text in photo.texts))
    return store


def read_texts(store: Store, backbone: Backbone, texts: Iterable[str]) -> None:
    """Compute and store the states of the `texts` that `store` does not have yet."""
    stored_keys = store.get_keys("text")
    missing = sorted((text for text in dict.fromkeys(texts) if text not in stored_keys), key=len)
    with tqdm(
        total=len(missing), desc="Reading captions", unit="caption", disable=None if missing else True
    ) as progress_bar:
        for batch in batched(missing, 256, strict=False):
            store.put_states("text", batch, backbone.compute_text_states(batch))
            progress_bar.update(len(batch))


@contextmanager
def open_update(
    photos: Path, states: Path, options: ReadOptions, head: SunstoneConfig | None = None
) -> Iterator[StoreUpdate]:
    """Lock the store and synchronize its photo list with `photos`. On exit, prune the states of deleted photos."""
    if not photos.is_dir():
        raise NotADirectoryError(f"{photos} is not a directory")
    listing_errors: list[OSError] = []
    files = list_files(photos, listing_errors.append)
    if not any(map(is_photo, files)):
        raise ValueError(f"there is no photo in {photos}" + (f" ({listing_errors[0]})" if listing_errors else ""))
    for error in listing_errors:
        log_message(f"skipped {error.filename}: {error.strerror}")
    store = Store(states) if Store.exists(states) else Store.create(states)
    with lock_directory(store.directory):  # readers do not take the lock
        _check_photo_directory(store, photos, files)
        _configure_store(store, photos, options, head)
        update = StoreUpdate(store, options)
        update.scan(files)
        yield update
        if not store.list_photos():
            raise ValueError(f"none of the photos in {photos} could be read")
        if not listing_errors and update.all_files_read:  # a transient I/O error must not delete states
            store.prune()


def _check_photo_directory(store: Store, photos: Path, files: Sequence[Path]) -> None:
    """Raise unless `photos` is the store's photo directory, or its new location after a move.

    A directory with other photos is rejected even if the original is missing, since its disk may be unmounted.
    """
    if store.get_keys("image") and store.photo_directory != photos.resolve():
        indexed_names = {Path(photo.path).name for photo in store.list_photos()}
        if store.photo_directory.is_dir() or indexed_names.isdisjoint(file.name for file in files):
            raise ValueError(
                f"{store.directory} belongs to the photos in {store.photo_directory}: use another directory"
            )


def _configure_store(store: Store, photos: Path, options: ReadOptions, head: SunstoneConfig | None) -> None:
    if head and not (head.backbone and head.image_views):
        raise ValueError("the head's config has no backbone or layer: pass both to from_published, and save the head")
    if not store.get_keys("image"):
        backbone = head.backbone if head else options.backbone
        config = create_default_config(
            backbone or DEFAULT_BACKBONE, options.layers, options.processor, options.max_pixels
        )
        if head:
            image_views = tuple(sorted({*config.image_views, *head.image_views}))
            config = replace(
                head, image_views=image_views, text_views=tuple(sorted({*config.text_views, *head.text_views}))
            )
        store.set_config(
            config, options.dtype or select_fastest_dtype(None if options.device == "auto" else options.device)
        )
    requested = store.config
    if options.backbone:
        requested = replace(requested, backbone=resolve_backbone_name(options.backbone))
    if options.layers:
        image_views, text_views = parse_views(options.layers)
        requested = replace(requested, image_views=image_views, text_views=text_views)
    if options.processor is not None:
        requested = replace(requested, processor=options.processor)
    if options.max_pixels is not None:
        requested = replace(requested, max_pixels=options.max_pixels)
    store.check_config(requested)
    if head:
        store.check_config(head)
    if options.dtype not in (None, store.dtype):
        raise ValueError(
            f"{store.directory} was created with dtype {store.dtype}, not {options.dtype}: use another directory"
        )
    store.photo_directory = photos


class StoreUpdate:
    """One update of a store from its photo directory."""

    def __init__(self, store: Store, options: ReadOptions) -> None:
        self.store = store
        self.options = options
        self.directory = store.photo_directory
        self.backbone = Backbone(store.config, store.dtype, options.device)
        self.has_captions = False
        self.all_files_read = True
        self._unreadable_digests: set[str] = set()

    def scan(self, files: list[Path]) -> None:
        """Hash new and changed files, remove missing ones, and read the captions."""
        photos = list(filter(is_photo, files))
        self._scan_captions(files, photos)
        indexed = self.store.list_photos()
        signatures = self.store.get_stat_signatures()
        existing_paths = set()
        with tqdm(
            total=len(photos), desc="Scanning for changes", unit="file", disable=None, leave=False
        ) as progress_bar:
            for batch in batched(photos, 500, strict=False):
                changed = []
                for photo in batch:
                    path = self.directory / photo
                    name = photo.as_posix()
                    try:
                        status = path.stat()
                        if not path.is_file():
                            raise OSError(0, "not a regular file")
                        # ctime detects a file that was replaced by a rename, or whose mtime was restored.
                        stat_signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                        if signatures.get(name) != stat_signature:
                            changed.append((name, stat_signature, compute_file_digest(path)))
                        existing_paths.add(name)
                    except OSError as error:
                        log_message(f"skipped {path}: {error.strerror}")
                        self.all_files_read &= name not in signatures
                self.store.put_photos(changed)
                progress_bar.update(len(batch))
        self.store.remove_photos(signatures.keys() - existing_paths)
        new_path_digests = {photo.digest for photo in self.store.list_photos() if photo.path not in signatures}
        if removed_paths := [
            photo.path for photo in indexed if photo.path not in existing_paths and photo.digest not in new_path_digests
        ]:
            count_text = "1 photo" if len(removed_paths) == 1 else f"{len(removed_paths):,} photos"
            log_message(
                f"removed {count_text} from {self.store.directory}: "
                f"{', '.join(removed_paths[:3])}{', ...' * (len(removed_paths) > 3)}"
            )

    def _scan_captions(self, files: list[Path], photos: list[Path]) -> None:
        """Read the captions. If the options specify no caption source, reuse that of the previous run."""
        options = self.options
        source = self.store.get_setting("captions") or {"file": None, "column": None, "ignore": False}
        if options.captions or options.no_captions:
            file = str(options.captions.resolve()) if options.captions else None
            source = {"file": file, "column": None, "ignore": options.no_captions}
        if options.caption_column:
            source |= {"column": options.caption_column, "ignore": False}
        paths = [Path(source["file"])] if source["file"] else find_metadata_files(self.directory, files)
        try:
            captions = read_captions(
                [] if source["ignore"] else paths, self.directory, photos, log_message, source["column"]
            )
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(f"{error} (pass {format_parameter('no_captions', True)} to ignore captions)") from error
        self.store.set_captions(captions)
        self.store.set_setting("captions", source)
        self.has_captions = bool(captions)

    def list_unprocessed_photos(self) -> list[Photo]:
        processed_digests = self.store.get_keys("image") | self._unreadable_digests
        return [
            photo for photo in self.store.list_photos(include_unprocessed=True) if photo.digest not in processed_digests
        ]

    def read_images(self, photos: Sequence[Photo]) -> None:
        for digests, images in self._iter_image_batches(photos, "Reading photos"):
            self.store.put_states("image", digests, self.backbone.compute_image_states(images))

    def generate_captions(self, target_count: int) -> None:
        """Caption photos with the backbone, in digest order, until `target_count` of them have a caption."""
        captioned_digests = self.store.get_captioned_digests()
        uncaptioned = {
            photo.digest: photo
            for photo in self.store.list_photos(include_unprocessed=True)
            if photo.digest not in captioned_digests
        }
        selected = [
            uncaptioned[digest] for digest in sorted(uncaptioned)[: max(target_count - len(captioned_digests), 0)]
        ]
        for digests, images in self._iter_image_batches(selected, "Reading and captioning photos"):
            self.store.put_states("image", digests, *self.backbone.caption_images(images))

    def _iter_image_batches(self, photos: Sequence[Photo], description: str) -> Iterator[tuple[list[str], list[Any]]]:
        """Yield the digests and images of the distinct, decodable `photos`. The next batch is decoded in threads."""
        distinct = list({photo.digest: photo for photo in photos}.values())
        batches = list(batched(distinct, self.options.batch_size, strict=False))
        progress_bar = tqdm(
            total=len(distinct), desc=description, unit="photo", delay=0, disable=None if distinct else True
        )
        with progress_bar, ThreadPoolExecutor(4) as pool:
            prefetched = pool.map(self._try_open_photo, batches[0] if batches else [])
            for next_index, batch in enumerate(batches, 1):
                opened = [
                    (photo.digest, image) for photo, image in zip(batch, prefetched, strict=True) if image is not None
                ]
                prefetched = pool.map(self._try_open_photo, batches[next_index] if next_index < len(batches) else [])
                if opened:
                    yield [digest for digest, _ in opened], [image for _, image in opened]
                progress_bar.update(len(batch))

    def _try_open_photo(self, photo: Photo) -> Any:
        try:
            return open_photo(self.directory / photo.path)
        except ValueError as error:
            log_message(f"skipped {error}")
            self._unreadable_digests.add(photo.digest)
            return None
