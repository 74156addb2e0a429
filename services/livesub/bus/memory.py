"""The back end that keeps its logs in memory."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from livesub.bus.base import Entry
from livesub.bus.local import LocalBus
from livesub.bus.subjects import RETENTION, get_log_kind, get_session_id
from livesub.errors import ConflictError
from livesub.runtime.tracing import Headers


@dataclass
class _MemoryLog:
    entries: deque[Entry[bytes]] = field(default_factory=deque)
    byte_count: int = 0
    end_position: int = 0
    written_at: float = field(default_factory=time.monotonic)
    readers: set[asyncio.Event] = field(default_factory=set)


class MemoryBus(LocalBus):
    outage = ""

    def __init__(self) -> None:
        super().__init__()
        self._logs: defaultdict[str, _MemoryLog] = defaultdict(_MemoryLog)

    async def delete_session(self, session_id: str) -> None:
        for subject in [subject for subject in self._logs if get_session_id(subject) == session_id]:
            del self._logs[subject]

    async def list_session_ids(self, kind: str) -> list[str]:
        self._evict_logs()
        return [
            get_session_id(subject)
            for subject, log in self._logs.items()
            if log.entries and get_log_kind(subject) == kind
        ]

    async def _append_bytes(self, subject: str, data: bytes, headers: Headers, after: int | None) -> int:
        if subject not in self._logs:
            self._evict_logs()
        log = self._logs[subject]
        if after not in (None, log.end_position):
            raise ConflictError(f"{subject} has another writer")
        log.end_position += 1
        log.entries.append(Entry(data, log.end_position, headers))
        log.byte_count += len(data)
        log.written_at = time.monotonic()
        retention = RETENTION[get_log_kind(subject)]
        while log.byte_count > retention.max_memory_log_bytes or len(log.entries) > retention.max_count:
            log.byte_count -= len(log.entries.popleft().message)
        for reader in log.readers:
            reader.set()
        return log.end_position

    def _evict_logs(self) -> None:
        """Delete unread logs that have expired, and the least recently written of a kind that exceeds its size."""
        bytes_by_kind, now = Counter[str](), time.monotonic()
        for subject, log in sorted(self._logs.items(), key=lambda item: -item[1].written_at):
            retention = RETENTION[kind := get_log_kind(subject)]
            bytes_by_kind[kind] += log.byte_count
            is_expired = now - log.written_at > retention.max_age_s > 0
            if not log.readers and (is_expired or bytes_by_kind[kind] > retention.max_total_bytes):
                del self._logs[subject]

    async def _read_subject(self, subject: str, after: int) -> AsyncGenerator[list[Entry[bytes]]]:
        log, appended, position = self._logs[subject], asyncio.Event(), after
        log.readers.add(appended)
        try:
            while True:
                appended.clear()
                unread = list(itertools.islice(reversed(log.entries), max(0, log.end_position - position)))[::-1]
                position = log.end_position
                if unread:
                    yield unread
                await appended.wait()
        finally:
            log.readers.discard(appended)

    async def _get_last_raw_entry(self, subject: str) -> Entry[bytes] | None:
        log = self._logs.get(subject)
        return log.entries[-1] if log and log.entries else None

    async def _delete_subject(self, subject: str) -> None:
        self._logs.pop(subject, None)
