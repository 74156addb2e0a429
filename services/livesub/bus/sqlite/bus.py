"""Keeps the end of each log in memory, and accesses the files from threads so that no session waits for another."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from google.protobuf.message import Message

from livesub.bus.base import Entry, Log
from livesub.bus.local import LocalBus
from livesub.bus.sqlite.session_file import LogEnd, SessionFile
from livesub.bus.subjects import get_log_kind, get_session_id
from livesub.errors import ConflictError, UnavailableError
from livesub.runtime.tracing import Headers

log = logging.getLogger(__name__)

THREAD_COUNT = 4
SYNC_INTERVAL_S, IDLE_TIMEOUT_S, RETRY_INTERVAL_S = 5, 15, 0.2


@dataclass
class _SessionLogs:
    file: SessionFile
    ends: dict[str, LogEnd] = field(default_factory=dict)  # By subject, as is the next.
    released_positions: dict[str, int] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    used_at: float = 0  # 0 while the file is closed.


class SqliteBus(LocalBus):
    """Appends are retried for up to `outage_timeout_s` while the disk refuses them."""

    is_durable = True

    def __init__(self, directory: Path, outage_timeout_s: float) -> None:
        super().__init__()
        self._directory, self._outage_timeout_s = directory / "sessions", outage_timeout_s
        self._sessions: dict[str, _SessionLogs] = {}
        self._subjects_by_kind = defaultdict[str, set[str]](set)
        self._readers: dict[str, set[asyncio.Event]] = {}
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "sqlite")
        self._write_errors: dict[object, str] = {}  # By append that is being retried.

    @classmethod
    async def open_directory(cls, directory: Path, outage_timeout_s: float = 600) -> Self:
        bus = cls(directory, outage_timeout_s)
        await asyncio.to_thread(bus._load_sessions)
        bus.tasks.start_task(bus._sync_files())
        return bus

    @property
    def outage(self) -> str:
        return next(iter(self._write_errors.values()), "")

    async def close(self) -> None:
        await super().close()
        await self.tasks.cancel_tasks()
        await asyncio.to_thread(self._close_files)

    async def list_session_ids(self, kind: str) -> list[str]:
        return sorted({get_session_id(subject) for subject in self._subjects_by_kind[kind]})

    def release_entries[M: Message](self, target: Log[M], position: int) -> None:
        if session := self._sessions.get(get_session_id(target.subject)):
            session.released_positions[target.subject] = position

    async def delete_session(self, session_id: str) -> None:
        async def delete_file(session: _SessionLogs) -> None:
            await self._run_in_thread(session.file.delete_file)
            del self._sessions[session_id]
            for subject in session.ends:
                self._subjects_by_kind[get_log_kind(subject)].discard(subject)

        await self._run_exclusively(session_id, delete_file)

    async def _append_bytes(self, subject: str, data: bytes, headers: Headers, after: int | None) -> int:
        async def append_entry(session: _SessionLogs) -> int:
            position, offset = (last.entry.position, last.offset) if (last := session.ends.get(subject)) else (0, 0)
            if after not in (None, position):
                raise ConflictError(f"{subject} has another writer")
            end = LogEnd(Entry(data, position + 1, headers), offset + len(data))
            released_position = min(position, session.released_positions.get(subject, 0))
            await self._run_in_thread(lambda: session.file.append_entry(subject, end, released_position))
            session.ends[subject] = end
            self._subjects_by_kind[get_log_kind(subject)].add(subject)
            for reader in self._readers.get(subject, ()):
                reader.set()
            return position + 1

        deadline = time.monotonic() + self._outage_timeout_s
        try:
            while True:
                try:
                    return await self._run_exclusively(get_session_id(subject), append_entry)
                except UnavailableError as error:
                    if not self.outage:
                        log.error("%s", error)
                    if time.monotonic() > deadline:
                        raise
                    self._write_errors[append_entry] = str(error)
                await asyncio.sleep(RETRY_INTERVAL_S)
        finally:
            self._write_errors.pop(append_entry, None)

    async def _read_subject(self, subject: str, after: int) -> AsyncGenerator[list[Entry[bytes]]]:
        async def read_entries(session: _SessionLogs) -> list[Entry[bytes]]:
            return await self._run_in_thread(lambda: session.file.read_entries(subject, after))

        (readers := self._readers.setdefault(subject, set())).add(appended := asyncio.Event())
        try:
            while True:
                appended.clear()
                if not (last := await self._get_last_raw_entry(subject)) or last.position <= after:
                    await appended.wait()
                    continue
                is_next = last.position == after + 1
                batch = [last] if is_next else await self._run_exclusively(get_session_id(subject), read_entries)
                after = (batch or [last])[-1].position
                if batch:
                    yield batch
        finally:
            readers.discard(appended)
            if not readers:
                del self._readers[subject]

    async def _get_last_raw_entry(self, subject: str) -> Entry[bytes] | None:
        session = self._sessions.get(get_session_id(subject))
        return end.entry if session and (end := session.ends.get(subject)) else None

    async def _delete_subject(self, subject: str) -> None:
        async def delete_log(session: _SessionLogs) -> None:
            if subject in session.ends:
                await self._run_in_thread(lambda: session.file.delete_log(subject))
                del session.ends[subject]
                session.released_positions.pop(subject, None)
                self._subjects_by_kind[get_log_kind(subject)].discard(subject)

        await self._run_exclusively(get_session_id(subject), delete_log)

    async def _run_exclusively[T](self, session_id: str, operation: Callable[[_SessionLogs], Awaitable[T]]) -> T:
        """Run `operation` while it holds the session's lock."""
        while True:
            session = self._sessions.get(session_id) or self._add_session(session_id)
            async with session.lock:
                if self._sessions.get(session_id) is session:  # Otherwise it was deleted meanwhile.
                    session.used_at = time.monotonic()
                    return await operation(session)

    async def _run_in_thread[T](self, job: Callable[[], T]) -> T:
        """Cancellation is postponed until the caller's next await, so that memory always reflects the file."""
        future, task = asyncio.get_running_loop().run_in_executor(self._executor, job), asyncio.current_task()
        cancel_count = 0
        try:
            while True:
                try:
                    return await asyncio.shield(future)
                except asyncio.CancelledError:
                    cancel_count += 1
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"cannot use state_dir: {getattr(error, 'strerror', error)}") from error
        finally:
            for _ in range(cancel_count):
                assert task
                task.uncancel()
                task.cancel()

    def _add_session(self, session_id: str) -> _SessionLogs:
        # Ids that differ in letter case need distinct names on a file system that ignores it.
        name = "".join(f"+{char.lower()}" if char.isupper() else char for char in session_id)
        session = self._sessions[session_id] = _SessionLogs(SessionFile(self._directory / f"{name}.sqlite"))
        return session

    def _close_files(self) -> None:
        self._executor.shutdown()
        for session in list(self._sessions.values()):
            session.file.close()

    def _load_sessions(self) -> None:
        for path in self._directory.glob("*.sqlite"):
            try:
                with contextlib.closing(SessionFile(path)) as file:
                    ends = file.read_log_ends()
            except sqlite3.OperationalError as error:
                raise UnavailableError(f"cannot open {path}: {error}") from error
            except sqlite3.DatabaseError as error:
                log.error("%s is damaged, and was renamed: %s", path, error)
                path.rename(path.with_suffix(f".damaged-{round(time.time())}"))
                continue
            if ends:
                self._add_session(get_session_id(next(iter(ends)))).ends = ends
            for subject in ends:
                self._subjects_by_kind[get_log_kind(subject)].add(subject)

    async def _sync_files(self) -> None:
        """Bound what a power failure can lose, and close the files that are not in use."""
        while True:
            await asyncio.sleep(SYNC_INTERVAL_S)
            for session_id, session in [item for item in self._sessions.items() if item[1].used_at]:
                async with session.lock:
                    is_idle = time.monotonic() - session.used_at > IDLE_TIMEOUT_S
                    with contextlib.suppress(UnavailableError):  # The next append reports it.
                        await self._run_in_thread(session.file.close if is_idle else session.file.sync_to_disk)
                        session.used_at *= not is_idle
                    if is_idle and not session.ends and self._sessions.get(session_id) is session:
                        del self._sessions[session_id]
