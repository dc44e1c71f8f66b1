"""The default store: one SQLite file, which one coordinator holds locked."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from meshgate_coordinator.store.base import StoreError, StoreUnavailableError

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"mesh", "big")
# SQLite checks its own structure, but not what is in a value.
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE records (key TEXT PRIMARY KEY, value BLOB NOT NULL, crc INTEGER NOT NULL);
    COMMIT;
"""


def from_location(location: str) -> SqliteStore:
    return SqliteStore(Path(location).expanduser())


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._db: sqlite3.Connection | None = None

    async def acquire(self) -> dict[str, bytes]:
        try:
            return await self._in_thread(self._open)
        except OSError as error:
            raise StoreError(f"cannot open {self._path}: {error.strerror}") from None
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise StoreError("another coordinator is using it") from None
            advice = "" if "readonly" in str(error) else "; restore a backup, or name another file"
            raise StoreError(f"{error}{advice}") from None

    async def write(self, changes: Mapping[str, bytes | None]) -> None:
        try:
            await self._in_thread(lambda: self._write(changes))
        except sqlite3.Error as error:
            raise StoreUnavailableError(str(error)) from None

    def trouble(self) -> None:
        return None

    async def deposed(self) -> None:
        await asyncio.Future()

    async def close(self) -> None:
        if self._db:
            await self._in_thread(self._db.close)
        self._thread.shutdown()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _open(self) -> dict[str, bytes]:
        if not self._path.is_file():  # It will hold IDs. SQLite gives its journal the same mode.
            os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
        self._db = db = sqlite3.connect(self._path, timeout=0)
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        # Look before changing anything: the file may be somebody else's.
        is_new = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if not is_new and db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise StoreError("it is some other program's database; name another file")
        if (finding := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(f"it is damaged ({' '.join(finding.split())})")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        if is_new:
            db.executescript(_SCHEMA)
        db.executescript("BEGIN EXCLUSIVE; COMMIT")
        rows = {}
        for key, value, crc in db.execute("SELECT key, CAST(value AS BLOB), crc FROM records"):
            if crc != _crc(key, value):
                raise sqlite3.DatabaseError(f"record {key!r} is damaged")
            rows[key] = value
        return rows

    def _write(self, changes: Mapping[str, bytes | None]) -> None:
        assert self._db
        with self._db as db:
            db.executemany(
                "DELETE FROM records WHERE key = ?",
                [(key,) for key, value in changes.items() if value is None],
            )
            db.executemany(
                "INSERT OR REPLACE INTO records VALUES (?, ?, ?)",
                [(k, value, _crc(k, value)) for k, value in changes.items() if value is not None],
            )


def _crc(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))
