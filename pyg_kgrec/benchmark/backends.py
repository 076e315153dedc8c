"""Optuna storages with named locks, which end with the process that holds them.

A worker locks a fit while it runs, and stores it when it has ended. A killed worker therefore
leaves nothing to clean up, and no heartbeat or timeout delays the next one.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import filelock
import optuna
import sqlalchemy
from optuna.storages.journal import JournalFileBackend

from pyg_kgrec.benchmark.records import compute_digest
from pyg_kgrec.errors import InputError, WorkerError

JOURNAL_FILE = "study.jsonl"
LOCK_POLL_SECONDS = 0.002
CONNECT_TIMEOUT_SECONDS = 15
# The server releases the locks of an unreachable machine after 20 + 4 * 10 seconds.
KEEPALIVE_SETTINGS = {"idle": 20, "interval": 10, "count": 4}


class Backend(Protocol):
    storage: optuna.storages.BaseStorage

    def acquire_lock(self, *name: Any, blocking: bool = False) -> AbstractContextManager[bool]:
        """Hold the lock `name` in a `with` block, which receives whether it was acquired."""


class _RepairingJournal(JournalFileBackend):
    """Optuna's journal under a kernel lock. A write first removes any partial last line."""

    def __init__(self, path: Path, lock_path: Path) -> None:
        self.path = path
        self.file_lock = filelock.FileLock(lock_path, poll_interval=LOCK_POLL_SECONDS)
        super().__init__(str(path), self.file_lock)  # type: ignore[arg-type]

    def read_logs(self, log_number_from: int) -> Any:
        with self.file_lock:
            try:
                return list(super().read_logs(log_number_from))
            except ValueError as error:
                raise InputError(f"{self.path}: the study is corrupt: {error}") from error

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.file_lock, self.path.open("r+b") as file:
            if size := os.fstat(file.fileno()).st_size:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    complete_size = content.rfind(b"\n") + 1
                if complete_size < size:
                    file.truncate(complete_size)
            super().append_logs(logs)


class FileBackend:
    """A journal file in the output directory, for the processes of one machine."""

    def __init__(self, output_directory: Path) -> None:
        self.lock_directory = output_directory / ".locks"
        try:
            self.lock_directory.mkdir(parents=True, exist_ok=True)
            journal = _RepairingJournal(
                output_directory / JOURNAL_FILE, self.lock_directory / "journal"
            )
            self.storage: optuna.storages.BaseStorage = optuna.storages.JournalStorage(journal)
        except OSError as error:
            raise InputError(
                f"{output_directory}: cannot write the output directory: {error.strerror}."
            ) from error

    @contextmanager
    def acquire_lock(self, *name: Any, blocking: bool = False) -> Iterator[bool]:
        path = self.lock_directory / compute_digest(name)
        lock = filelock.FileLock(path, blocking=blocking, poll_interval=LOCK_POLL_SECONDS)
        with suppress(filelock.Timeout):
            lock.acquire()
        try:
            yield lock.is_locked
        finally:
            if lock.is_locked:
                # filelock discards a lock on an unlinked file. Windows refuses the unlink.
                with suppress(OSError):
                    path.unlink()
                lock.release()


class PostgresBackend:
    """Optuna's tables in PostgreSQL, with advisory locks on a connection of their own."""

    def __init__(self, url: sqlalchemy.URL) -> None:
        options = {"connect_args": {"connect_timeout": CONNECT_TIMEOUT_SECONDS}}
        self.connection = sqlalchemy.create_engine(
            url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool, **options
        ).connect()
        for name, value in KEEPALIVE_SETTINGS.items():
            self.connection.exec_driver_sql(f"SET tcp_keepalives_{name} = {value}")
        # Concurrent first connections would each create the tables.
        with self.acquire_lock("schema", blocking=True):
            self.database = optuna.storages.RDBStorage(
                url.render_as_string(hide_password=False), {**options, "pool_pre_ping": True}
            )
        self.storage = optuna.storages.get_storage(self.database)

    @contextmanager
    def acquire_lock(self, *name: Any, blocking: bool = False) -> Iterator[bool]:
        key = sqlalchemy.literal(int(compute_digest(name), 16) >> 1, sqlalchemy.BigInteger)
        functions = sqlalchemy.func
        function = functions.pg_advisory_lock if blocking else functions.pg_try_advisory_lock
        is_locked = self.connection.scalar(sqlalchemy.select(function(key))) or blocking
        try:
            yield is_locked
        finally:
            if is_locked:
                self.connection.scalar(sqlalchemy.select(functions.pg_advisory_unlock(key)))


def _parse_url(storage_url: str) -> sqlalchemy.URL:
    # A second @ would move part of the password into the host name, which errors show.
    if storage_url.count("@") <= 1:
        with suppress(sqlalchemy.exc.ArgumentError, ValueError):
            url = sqlalchemy.make_url(storage_url)
            if url.get_backend_name() in ("postgresql", "postgres"):
                return url.set(drivername="postgresql+psycopg")
    raise InputError(
        "storage_url (--storage-url) must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
        "special characters percent-encoded. Without it, the study is a file in output_directory."
    )


def _describe_database_error(error: Exception, url: sqlalchemy.URL) -> str:
    message = " ".join(str(getattr(error, "orig", None) or error).split())
    for password in (url.password, *url.normalized_query.get("password", ())):
        message = message.replace(password, "***") if password else message
    return message


@contextmanager
def connect_postgres(storage_url: str) -> Iterator[PostgresBackend]:
    """Yield a backend. No database error, nor its traceback, shows the password."""
    url = _parse_url(storage_url)
    try:
        backend = PostgresBackend(url)
    except ImportError:
        raise InputError("storage_url needs psycopg: pip install 'pyg_kgrec[postgres]'.") from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        message = _describe_database_error(error, url)
        raise InputError(f"Cannot open storage_url (--storage-url): {message}") from None
    try:
        yield backend
    except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        message = _describe_database_error(error, url)
        raise WorkerError(f"The database failed; the same command resumes: {message}") from None
    finally:
        backend.connection.close()
        backend.database.engine.dispose()
