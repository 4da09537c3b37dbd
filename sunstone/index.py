"""Photo search. An index consists of a store of raw states, a head, and a cache of the head's image vectors."""

import hashlib
import json
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..files.atomic import atomic_directory, atomic_file
from ..files.parameters import format_parameter
from ..sunstone_head import SunstoneHead
from .embedder import Embedder
from .extraction import ReadOptions, StoreUpdate, compute_file_digest, open_update, read_texts
from .fitting import TrainOptions, compute_image_vectors, select_training_photos, train
from .photos import open_photo
from .store import INDEX_DIRECTORY, Store

CAPTION_TARGET_COUNT = 1000
_HEAD_DIRECTORY = "head"
_VECTORS_FILE = "vectors.safetensors"
# Generic captions that regularize the text mean and scale when the index has few captions.
_SUBJECTS = [
    "A man",
    "A woman",
    "A child",
    "Two people",
    "A dog",
    "A bird",
    "A red car",
    "Some food",
    "A house",
    "Trees",
]
_SCENES = ["", " in a room.", " on a city street.", " near the water.", " on a sunny day.", " at night."]
EXTRA_TEXTS = tuple(subject + scene for subject, scene in product(_SUBJECTS, _SCENES))


class PhotoHit(NamedTuple):
    path: Path
    score: float


def format_as_caption(query: str) -> str:
    """Format keywords as a sentence. The backbone tokenizes a word differently at the start of a text."""
    query = " ".join(query.split())
    if not query or (query[0].isupper() and query.endswith(".")):
        return query
    has_article = query.partition(" ")[0].lower() in ("a", "an", "the")
    return (query[0].upper() + query[1:] if has_article else f"There is {query}").rstrip(".") + "."


def build_index(
    photos: str | Path,
    directory: str | Path | None = None,
    head: SunstoneHead | None = None,
    options: ReadOptions | None = None,
    *,
    own_head: bool = False,
    caption_target_count: int = CAPTION_TARGET_COUNT,
) -> PhotoIndex:
    """Create or update the index of `photos`, in `directory` or by default inside `photos`.

    The index keeps `head` until another one is passed or `own_head` is true. Without a head, one is fitted on the
    photos' captions, and the backbone generates captions until `caption_target_count` photos have one.
    """
    if head is not None and own_head:
        raise ValueError(f"{format_parameter('head')} and {format_parameter('own_head', True)} are mutually exclusive")
    directory = Path(photos, INDEX_DIRECTORY) if directory is None else Path(directory)
    options = options or ReadOptions()
    with open_update(Path(photos), directory, options, head.config if head else None) as update:
        store = update.store
        if head is not None:
            store.set_setting("head", "given")
            _save_head(store, head)
        should_fit_head = own_head or store.get_setting("head") != "given" or not (directory / _HEAD_DIRECTORY).exists()
        if should_fit_head:
            update.generate_captions(caption_target_count)
        update.read_images(update.list_unprocessed_photos())
        if should_fit_head and store.list_photos():
            _fit_index_head(update)
        read_texts(store, update.backbone, (text for photo in store.list_captioned_photos() for text in photo.texts))
    return PhotoIndex(directory, device=options.device)


def _fit_index_head(update: StoreUpdate) -> None:
    store = update.store
    photos = select_training_photos(store, descriptions=True)
    if not photos:
        raise ValueError(f"no captioned photo outside the test split to fit a head on: pass {format_parameter('head')}")
    training_digest = hashlib.sha256(json.dumps(sorted(photos)).encode()).hexdigest()
    if store.get_setting("head") != training_digest or not (store.directory / _HEAD_DIRECTORY).exists():
        read_texts(store, update.backbone, [*EXTRA_TEXTS, *(text for photo in photos for text in photo.texts)])
        _save_head(store, train(store, TrainOptions(extra_texts=EXTRA_TEXTS), photos))
        store.set_setting("head", training_digest)


def _save_head(store: Store, head: SunstoneHead) -> None:
    with atomic_directory(store.directory / _HEAD_DIRECTORY, overwrite=True, discard=["**/*"]) as temporary_path:
        head.save_pretrained(temporary_path)


class PhotoIndex:
    """An index loaded into memory.

    `directory` is the index, or the photo directory that contains it. `head` overrides the index's stored head.
    """

    def __init__(self, directory: str | Path, head: SunstoneHead | None = None, device: str | None = None) -> None:
        self.store = Store(directory)
        self.photos = self.store.list_photos()
        if not self.photos or (head is None and not (self.store.directory / _HEAD_DIRECTORY).exists()):
            raise ValueError(
                f"{self.store.directory} is not a complete index: run `grt sunstone index`, "
                f"or pass {format_parameter('head')}"
            )
        self.head = head or SunstoneHead.from_pretrained(self.store.directory / _HEAD_DIRECTORY)
        self.store.check_config(self.head.config)
        self.photo_directory = self.store.photo_directory
        if not self.photo_directory.is_dir():
            raise FileNotFoundError(f"the photo directory {self.photo_directory} is missing: index its new location")
        self.embedder = Embedder(self.head, self.store.dtype, device)
        self.vectors = self._load_vectors(write_cache=head is None)

    def search(self, text: str, top: int = 10) -> list[PhotoHit]:
        return self.find_nearest(
            self.embedder.encode_texts([format_as_caption(text) if self.head.text_encoder is None else text])[0], top
        )

    def search_image(self, image: Any, top: int = 10) -> list[PhotoHit]:
        """Search by `image`, a path or an RGB Pillow image. A photo that is already indexed needs no backbone."""
        if isinstance(image, str | Path):
            digest = compute_file_digest(Path(image))
            for row, photo in enumerate(self.photos):
                if photo.digest == digest:
                    return self.find_nearest(self.vectors[row], top)
            image = open_photo(image)
        return self.find_nearest(self.embedder.encode_images([image])[0], top)

    def find_nearest(self, query: Tensor, top: int) -> list[PhotoHit]:
        """Return the `top` photos nearest to the unit vector `query`, skipping files deleted since the last update."""
        if top < 1:
            raise ValueError(f"top must be >= 1, got {top}")
        scores = self.vectors @ query.cpu()
        candidate_count = top
        while True:
            values, rows = scores.topk(min(candidate_count, len(scores)))
            paths = (self.photo_directory / self.photos[row].path for row in rows.tolist())
            hits = [PhotoHit(path, score) for path, score in zip(paths, values.tolist(), strict=True) if path.exists()]
            if len(hits) >= top or candidate_count >= len(scores):
                return hits[:top]
            candidate_count *= 4

    def get_captions(self) -> dict[Path, str]:
        """Map each captioned photo's path to its first caption, whether user-provided or generated."""
        first_captions = {photo.digest: photo.texts[0] for photo in self.store.list_captioned_photos(descriptions=True)}
        return {
            self.photo_directory / path: first_captions[digest]
            for path, digest in self.photos
            if digest in first_captions
        }

    def _load_vectors(self, write_cache: bool) -> Tensor:
        digests = [photo.digest for photo in self.photos]
        cache_path = self.store.directory / _VECTORS_FILE
        key = hashlib.sha256(json.dumps([self.head.config.image_views, digests]).encode())
        for tensor in self.head.image.state_dict().values():
            key.update(tensor.to("cpu", torch.float32).numpy().tobytes())
        with suppress(OSError, SafetensorError), safe_open(cache_path, "pt") as stored:
            if stored.metadata() == {"key": key.hexdigest()}:
                return stored.get_tensor("vectors")
        vectors = compute_image_vectors(self.head, self.store, digests)
        if write_cache:
            with (
                suppress(OSError),
                atomic_file(cache_path, overwrite=True) as temporary_path,
            ):  # the index may be read-only
                save_file({"vectors": vectors}, temporary_path, {"key": key.hexdigest()})
        return vectors
