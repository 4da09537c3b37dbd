"""Raw states on disk: one SQLite file in a folder. docs/sunstone-formats.md describes it."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..files.atomic import atomic_directory
from ..sunstone_head import SunstoneConfig, View
from .captions import Caption

FORMAT_VERSION = 1
INDEX_FOLDER = ".sunstone"  # where an index lives in its photo folder
_FILE = "states.sqlite"
_SCHEMA = f"""
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE photos (path BLOB PRIMARY KEY, stamp TEXT NOT NULL, digest TEXT NOT NULL);
CREATE TABLE captions (path BLOB NOT NULL, text TEXT NOT NULL, is_test INTEGER NOT NULL);
CREATE TABLE descriptions (digest TEXT PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE image_states (key TEXT PRIMARY KEY, state BLOB NOT NULL);
CREATE TABLE text_states (key TEXT PRIMARY KEY, state BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class Photo(NamedTuple):
    path: str  # relative to the photo folder
    digest: str


class CaptionedPhoto(NamedTuple):
    digest: str
    texts: list[str]
    is_test: bool = False
    is_described: bool = False  # by the backbone, for want of a caption


class Store:
    """Image states by the digest of the file's content, and text states by the text. Every write is one transaction."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        self.folder = folder if self.exists(folder) else folder / INDEX_FOLDER
        if not self.exists(self.folder):
            raise FileNotFoundError(f"{folder} holds no states: run `grt sunstone index` or `extract` first")
        with self._errors():
            self._db = sqlite3.connect(self.folder / _FILE, timeout=60, check_same_thread=False)
        [(version,)] = self._query("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise ValueError(f"{self.folder} has states format {version}: upgrade grt to read it")
        self.config = SunstoneConfig(**self.setting("states") or {})
        self.dtype: str = self.setting("dtype") or "float32"

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _FILE).is_file()

    @classmethod
    def create(cls, folder: Path) -> Self:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise FileExistsError(f"{folder} already holds other files: states need a folder of their own")
        with atomic_directory(folder) as draft:
            db = sqlite3.connect(draft / _FILE)
            db.executescript(_SCHEMA)
            db.close()
        return cls(folder)

    def set_reading(self, config: SunstoneConfig, dtype: str) -> None:
        """Change how states are read. Only for a store that has none yet."""
        settings = [("states", json.dumps(config.to_dict())), ("dtype", json.dumps(dtype))]
        self._write(("REPLACE INTO settings VALUES (?, ?)", settings))
        self.config, self.dtype = config, dtype

    def check(self, config: SunstoneConfig, any_build: bool = False) -> None:
        """Raise unless these states were read as `config` says. With `any_build`, the backbone's name may differ."""
        settings = ["prompt", "processor", "max_pixels"] + ["bos", "max_tokens"] * bool(config.text_views)
        for name in settings if any_build else ["backbone", *settings]:
            if (stored := getattr(self.config, name)) != (wanted := getattr(config, name)):
                raise ValueError(f"{self.folder} was made with {name} {stored!r}, not {wanted!r}: use another folder")
        self._positions("image", config.image_views)
        self._positions("text", config.text_views)

    def setting(self, key: str) -> Any:
        rows = self._query("SELECT value FROM settings WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def set_setting(self, key: str, value: Any) -> None:
        self._write(("REPLACE INTO settings VALUES (?, ?)", [(key, json.dumps(value))]))

    @property
    def photo_folder(self) -> Path:
        return (self.folder.resolve() / self.setting("photos")).resolve()

    @photo_folder.setter
    def photo_folder(self, folder: Path) -> None:
        here, folder = self.folder.resolve(), folder.resolve()
        # States inside the photo folder move with it.
        self.set_setting("photos", os.path.relpath(folder, here) if here.is_relative_to(folder) else str(folder))

    def stamps(self) -> dict[str, str]:
        return {os.fsdecode(path): stamp for path, stamp in self._query("SELECT path, stamp FROM photos")}

    def put_photos(self, rows: Iterable[tuple[str, str, str]]) -> None:
        """Each row is a path, its stamp and its digest."""
        self._write(("REPLACE INTO photos VALUES (?, ?, ?)", [(os.fsencode(path), *rest) for path, *rest in rows]))

    def remove_photos(self, paths: Iterable[str]) -> None:
        self._write(("DELETE FROM photos WHERE path = ?", [(os.fsencode(path),) for path in paths]))

    def photos(self, unread_too: bool = False) -> list[Photo]:
        """The photos that have a state, by path."""
        condition = "" if unread_too else "WHERE digest IN (SELECT key FROM image_states)"
        sql = f"SELECT path, digest FROM photos {condition} ORDER BY path"
        return [Photo(os.fsdecode(path), digest) for path, digest in self._query(sql)]

    def set_captions(self, captions: Iterable[Caption]) -> None:
        rows = [(os.fsencode(photo.as_posix()), text, is_test) for photo, text, is_test in captions]
        self._write(("DELETE FROM captions", [()]), ("INSERT INTO captions VALUES (?, ?, ?)", rows))

    def captioned(self, descriptions: bool = False) -> list[CaptionedPhoto]:
        """Each distinct photo with a state and captions. `descriptions` adds those that the backbone described."""
        texts: dict[str, dict[str, None]] = {}
        tests = set()
        sql = """SELECT digest, text, is_test FROM captions JOIN photos USING (path)
                 WHERE digest IN (SELECT key FROM image_states) ORDER BY captions.rowid"""
        for digest, text, is_test in self._query(sql):
            texts.setdefault(digest, {})[text] = None
            if is_test:
                tests.add(digest)
        found = [CaptionedPhoto(digest, list(unique), digest in tests) for digest, unique in texts.items()]
        sql = "SELECT digest, text FROM descriptions WHERE digest IN (SELECT digest FROM photos) ORDER BY digest"
        described = self._query(sql) if descriptions else []
        return found + [
            CaptionedPhoto(digest, [text], is_described=True) for digest, text in described if digest not in texts
        ]

    def digests_with_text(self) -> set[str]:
        """The photos that have a caption or a description, whether or not they have a state yet."""
        sql = """SELECT digest FROM photos WHERE path IN (SELECT path FROM captions)
                 OR digest IN (SELECT digest FROM descriptions)"""
        return {digest for (digest,) in self._query(sql)}

    def keys(self, side: str) -> set[str]:
        return {key for (key,) in self._query(f"SELECT key FROM {side}_states")}

    def put_states(self, side: str, keys: Sequence[str], states: Tensor, descriptions: Sequence[str] = ()) -> None:
        rows = [(key, state.astype("<f4").tobytes()) for key, state in zip(keys, states.numpy(), strict=True)]
        described = [(key, text) for key, text in zip(keys, descriptions, strict=False) if text]
        self._write(
            (f"REPLACE INTO {side}_states VALUES (?, ?)", rows), ("REPLACE INTO descriptions VALUES (?, ?)", described)
        )

    def states(self, side: str, keys: Sequence[str], views: Sequence[View]) -> Tensor:
        """[keys, views, width] for the side "image" or "text"."""
        positions, stored_views = self._positions(side, views), len(getattr(self.config, f"{side}_views"))
        states = np.empty((0, len(views), 0), np.float32)
        for row, key in enumerate(keys):
            found = self._query(f"SELECT state FROM {side}_states WHERE key = ?", key)
            if not found:
                raise ValueError(f"{self.folder} has no {side} state for {key!r}: run the extraction again")
            state = np.frombuffer(found[0][0], "<f4").reshape(stored_views, -1)
            if row == 0:
                states = np.empty((len(keys), len(views), state.shape[1]), np.float32)
            states[row] = state[positions]
        return torch.from_numpy(states)

    def prune(self) -> None:
        """Drop what belongs to no photo or caption any more."""
        texts = "SELECT text FROM captions UNION SELECT text FROM descriptions"
        self._write(
            ("DELETE FROM image_states WHERE key NOT IN (SELECT digest FROM photos)", [()]),
            ("DELETE FROM descriptions WHERE digest NOT IN (SELECT digest FROM photos)", [()]),
            (f"DELETE FROM text_states WHERE key NOT IN ({texts})", [()]),
        )

    def _positions(self, side: str, views: Sequence[View]) -> list[int]:
        stored = getattr(self.config, f"{side}_views")
        if missing := [view for view in views if view not in stored]:
            raise ValueError(
                f"{self.folder} has no {side} states for layer {missing[0]}, only for {', '.join(map(str, stored))}: "
                "read the photos into another folder, with --layers or --head"
            )
        return [stored.index(view) for view in views]

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._errors():
            return self._db.execute(sql, parameters).fetchall()

    def _write(self, *statements: tuple[str, Sequence[Any]]) -> None:
        with self._errors(), self._db:
            for sql, rows in statements:
                self._db.executemany(sql, rows)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise OSError(f"{self.folder / _FILE}: {error}") from error
