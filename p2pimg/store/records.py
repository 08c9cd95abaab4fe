"""Small records beside the blobs: tags, verdicts, pins and remembered peers.

Reads come from memory. Writes reach SQLite in the background, and wait in memory while the disk refuses them.
"""

import asyncio
import logging
import sqlite3
from collections.abc import ItemsView
from contextlib import closing
from pathlib import Path

log = logging.getLogger(__name__)

MAX_PER_TABLE = 50_000


class Table:
    """Text keys and byte values. Past its bound, the record written longest ago goes."""

    def __init__(self, records: "Records", name: str) -> None:
        self._records, self._name = records, name
        self._rows: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self._rows.get(key)

    def items(self) -> ItemsView[str, bytes]:
        return self._rows.items()

    def put(self, key: str, value: bytes) -> None:
        self._rows.pop(key, None)
        self._rows[key] = value
        self._records.changed(self._name, key, value)
        if len(self._rows) > MAX_PER_TABLE:
            self.delete(next(iter(self._rows)))

    def delete(self, key: str) -> None:
        if self._rows.pop(key, None) is not None:
            self._records.changed(self._name, key, None)


class Records:
    def __init__(self, root: Path) -> None:
        self._path = root / "records.db"
        self._tables: dict[str, Table] = {}
        self._unsaved: dict[tuple[str, str], bytes | None] = {}
        self._dirty = asyncio.Event()
        self._saving = asyncio.Lock()

    def table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(self, name)
        return self._tables[name]

    def changed(self, table: str, key: str, value: bytes | None) -> None:
        self._unsaved.pop((table, key), None)
        self._unsaved[table, key] = value
        if len(self._unsaved) > 2 * MAX_PER_TABLE:
            del self._unsaved[next(iter(self._unsaved))]
        self._dirty.set()

    def load(self) -> None:
        """Blocks. A damaged database is set aside: everything in it can be learnt again."""
        try:
            with closing(self._connect()) as database:
                for table, key, value in database.execute(
                    "SELECT tab, key, value FROM records ORDER BY rowid"
                ):
                    self.table(table)._rows[key] = value
        except sqlite3.OperationalError as error:
            log.warning("can't read the records", extra={"path": str(self._path), "error": str(error)})
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            log.warning("setting damaged records aside", extra={"path": str(self._path), "error": str(error)})
            self._path.replace(self._path.with_suffix(".damaged"))

    async def run(self) -> None:
        while True:
            await self._dirty.wait()
            await asyncio.sleep(0.1 if await self.save() else 5)

    async def save(self) -> bool:
        async with self._saving:
            self._dirty.clear()
            batch = dict(self._unsaved)
            try:
                if batch:
                    await asyncio.to_thread(self._write, batch)
            except sqlite3.Error as error:
                log.warning("can't save the records", extra={"path": str(self._path), "error": str(error)})
                self._dirty.set()
                return False
            for key, value in batch.items():
                if self._unsaved.get(key) is value:
                    self._unsaved.pop(key, None)
            return True

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=5)
        try:
            database.execute(
                "CREATE TABLE IF NOT EXISTS records (tab TEXT, key TEXT, value BLOB, UNIQUE (tab, key))"
            )
        except sqlite3.Error:
            database.close()
            raise
        return database

    def _write(self, batch: dict[tuple[str, str], bytes | None]) -> None:
        with closing(self._connect()) as database, database:
            for (table, key), value in batch.items():
                if value is None:
                    database.execute("DELETE FROM records WHERE tab = ? AND key = ?", (table, key))
                else:
                    database.execute("REPLACE INTO records VALUES (?, ?, ?)", (table, key, value))
