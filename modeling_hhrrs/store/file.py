"""A store's SQLite file: one table of records, each with a checksum."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from ..data.writers import write_atomically
from ..reviews import UserInputError
from .migration import FORMAT_1_TABLES, read_format_1
from .records import Record, decode_record, encode_record

FORMAT_VERSION = 2  # in `PRAGMA user_version`, which format 1 left at 0
_APPLICATION_ID = int.from_bytes(b"HHRS")
_LOCK_TIMEOUT_SECONDS = 60
# A rollback journal is deleted at each commit, whereas a write-ahead log would retain deleted rows. EXTRA also syncs
# the directory after that deletion, without which a power failure could roll back an acknowledged commit.
_WRITER_SETTINGS = """
    PRAGMA journal_mode = DELETE;
    PRAGMA synchronous = EXTRA;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY;
"""


class StoreError(OSError):
    """SQLite could not read or write the store, for example because the disk is full."""


def read_records(path: str | Path) -> dict[int, Record]:
    """The records of an existing store, by key. It changes nothing, so a server may be using the store."""
    with closing(StoreFile(path)) as file:
        return file.read_records()


def create_store_file(path: Path) -> None:
    """Writes a store with no records, readable by its owner only. It is atomic, so an empty file is always damage."""
    with write_atomically(path) as (temporary_path,):
        os.close(os.open(temporary_path, os.O_CREAT | os.O_WRONLY, 0o600))
        with closing(sqlite3.connect(temporary_path)) as connection:
            _create_schema(connection)


def _create_schema(connection: sqlite3.Connection) -> None:
    connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    connection.execute(
        "CREATE TABLE records (key INTEGER PRIMARY KEY, content BLOB NOT NULL, checksum INTEGER NOT NULL)"
    )
    # hhrrs 0.5 would add its own empty tables, and serve the erased reviews. With this one, it fails to start.
    connection.execute("CREATE TABLE reviews (unused)")


class StoreFile:
    """A connection to an existing store. Its callers must not use it from two threads at once."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        if not self.path.is_file():
            raise UserInputError(f"store {self.path} does not exist, or is not a file.")
        with self._translate_errors():
            uri = f"{self.path.as_uri()}?mode=rw"
            self._connection = sqlite3.connect(uri, _LOCK_TIMEOUT_SECONDS, uri=True, check_same_thread=False)
        self._connection.text_factory = bytes  # the error for invalid UTF-8 would quote a review

    def close(self) -> None:
        self._connection.close()

    def read_records(self) -> dict[int, Record]:
        """The records by key. Raises `UserInputError` unless the file is an intact store of a supported format."""
        with self._translate_errors(), self._connection:
            self._connection.execute("BEGIN")
            self._check_integrity()
            try:
                if self._get_pragma("user_version") == 0:
                    return dict(enumerate(read_format_1(self._connection)))
                return {key: _decode_row(*row) for key, *row in self._connection.execute("SELECT * FROM records")}
            except (ValueError, KeyError, TypeError):  # their messages can quote a review
                raise self._create_damage_error("a record is corrupt") from None

    def prepare_for_writing(self, records: Mapping[int, Record]) -> None:
        """Sets the connection's durability, and migrates a file of format 1. `records` are from `read_records`."""
        with self._translate_errors():
            self._connection.executescript(_WRITER_SETTINGS)
            if self._get_pragma("user_version") == FORMAT_VERSION:
                return
            with self._connection:
                self._connection.execute("BEGIN")
                for name in FORMAT_1_TABLES:
                    self._connection.execute(f"DROP TABLE {name}")
                _create_schema(self._connection)
                self._insert_records(records)

    def write_records(self, records: Mapping[int, Record | None]) -> None:
        """Writes `records` in one durable transaction. None deletes a key."""
        with self._translate_errors(), self._connection:
            self._connection.executemany("DELETE FROM records WHERE key = ?", [(key,) for key in records])
            self._insert_records({key: record for key, record in records.items() if record is not None})

    def remove_deleted_bytes(self) -> None:
        """Rewrites the file. `secure_delete` misses the copies of rows that B-tree rebalancing leaves in a page."""
        with self._translate_errors():
            self._connection.execute("VACUUM")

    def _insert_records(self, records: Mapping[int, Record]) -> None:
        contents = ((key, encode_record(record)) for key, record in records.items())
        rows = ((key, content, zlib.crc32(content)) for key, content in contents)
        self._connection.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)

    def _get_pragma(self, name: str) -> int:
        return int(self._connection.execute(f"PRAGMA {name}").fetchone()[0])

    def _check_integrity(self) -> None:
        application_id, size = self._get_pragma("application_id"), self.path.stat().st_size
        if not size:
            raise self._create_damage_error("the file is empty")
        if application_id != _APPLICATION_ID:
            raise UserInputError(f"store {self.path} is not a store that hhrrs created. Choose another path.")
        if (version := self._get_pragma("user_version")) > FORMAT_VERSION:
            raise UserInputError(f"store {self.path} has format version {version}. Upgrade hhrrs to open it.")
        if size < self._get_pragma("page_count") * self._get_pragma("page_size"):
            raise self._create_damage_error("the file is truncated")
        if self._connection.execute("PRAGMA integrity_check(1)").fetchone() != (b"ok",):
            raise self._create_damage_error("PRAGMA integrity_check fails")

    def _create_damage_error(self, reason: str) -> UserInputError:
        return UserInputError(
            f"store {self.path} is damaged: {reason}. Restore it from a backup. Deleting it starts a new store, in "
            "which no review is deleted and no customer is erased."
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT:
                raise self._create_damage_error("SQLite finds it malformed") from None
            raise StoreError(f"SQLite failed on store {self.path}: {error}.") from None


def _decode_row(content: bytes, checksum: int) -> Record:
    if zlib.crc32(content) != checksum:
        raise ValueError("a record does not match its checksum")
    return decode_record(content)
