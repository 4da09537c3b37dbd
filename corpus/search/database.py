"""The SQLite file under an index: detecting writes by other programs, and erasing deleted bytes."""

import sqlite3
from pathlib import Path


class Database:
    def __init__(self, file: Path | None, schema: str, session_script: str) -> None:
        """Connect to a database in `file`, or in memory. `session_script` runs on each new connection."""
        self._file = file
        self._schema = schema
        self._session_script = session_script
        self._connection = self._connect()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._file or ":memory:", check_same_thread=False)

    def initialize(self) -> None:
        """Create the schema if the database is empty, and run the session script."""
        is_new = not self._connection.execute("SELECT 1 FROM sqlite_master").fetchone()
        self._connection.executescript(self._schema * is_new + self._session_script)
        if is_new:
            self._write_signature()

    def close(self) -> None:
        self._connection.close()

    def commit(self) -> None:
        if self._connection.in_transaction:
            self._connection.commit()
            self._write_signature()

    @property
    def signature(self) -> bytes:
        """The file's size and times, which change with each write."""
        assert self._file
        status = self._file.stat()
        return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def has_valid_signature(self) -> bool:
        """Return whether the last write to the file was a completed `commit`."""
        assert self._file
        signature_path = self._file.with_suffix(".seal")
        return signature_path.exists() and signature_path.read_bytes() == self.signature

    def _write_signature(self) -> None:
        if self._file:
            self._file.with_suffix(".seal").write_bytes(self.signature)

    def request_compaction(self) -> None:
        """Record, in the transaction that deletes data, that `compact` has work. An interruption cannot lose this."""
        self._connection.execute("PRAGMA user_version = 1")

    def compact(self) -> None:
        """Replace the file with a copy of its live rows, if that was requested.

        `secure_delete` is not sufficient: SQLite leaves copies of rows in the unused space of pages that it rebalances.
        """
        if not self._file or self._connection.execute("PRAGMA user_version").fetchone() == (0,):
            return
        copy_path = self._file.with_suffix(".new")
        try:
            copy_path.unlink(missing_ok=True)
            copy_path.touch(0o600)
            self._connection.execute("VACUUM INTO CAST(? AS TEXT)", (bytes(copy_path),))
            self.close()
            copy_path.replace(self._file)
        finally:
            copy_path.unlink(missing_ok=True)
        self._connection = self._connect()
        self._connection.executescript(f"{self._session_script} PRAGMA user_version = 0;")
        self._write_signature()
