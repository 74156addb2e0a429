"""Shares one reader of each commit log among its subscribers, and a second one among those that are far behind."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from livesub.bus import commits, subjects
from livesub.bus.base import Bus, Entry, Log
from livesub.runtime.tasks import cancel_and_wait
from livesub.v1.messages_pb2 import Commit, Session

BATCH_SIZE = 128  # Bounds the memory of a subscriber that is far behind, and how long it blocks the event loop.
RECENT_COMMIT_COUNT = 500


class _CachedLog:
    """A log's latest `max_count` commits, or all of them if it is None."""

    def __init__(self, bus: Bus, log: Log[Commit], max_count: int | None) -> None:
        self._log, self._entries = log, deque[Entry[bytes]](maxlen=max_count)
        self._latest, self._changed = Commit(), asyncio.Event()
        self.last_evicted_seq = -1
        self.subscriber_count = 0
        self.reader_task = asyncio.create_task(self._read_log(bus))  # `get_batch` raises its error.
        self.reader_task.add_done_callback(lambda _: self._changed.set())

    async def get_batch(self, from_seq: int) -> list[Entry[Commit]]:
        """Return commits from `from_seq`, or the last one of an ended log. Else wait for a change and return []."""
        if self._entries and (from_seq <= self._latest.seq or self._latest.last):
            start = max(0, len(self._entries) - 1 - max(0, self._latest.seq - from_seq))
            return list(map(self._log.decode_entry, itertools.islice(self._entries, start, start + BATCH_SIZE)))
        if self.reader_task.done():
            self.reader_task.result()
        await self._changed.wait()
        return []

    async def _read_log(self, bus: Bus) -> None:
        # Positions increase by at least one, so this skips all but the latest commits.
        last, max_count = await bus.get_last_entry(self._log), self._entries.maxlen
        after = max(0, last.position - max_count) if last and max_count and last.message.seq > max_count else 0
        async with aclosing(bus.read_log(self._log, after)) as batches:
            async for batch in batches:
                for entry in batch:
                    if self._entries and entry.message.seq != self._latest.seq + 1:  # A lost store was partly restored.
                        self._entries.clear()
                    self._latest = commit = entry.message
                    if len(self._entries) == max_count or (after and not self._entries):
                        self.last_evicted_seq = commit.seq - max(1, len(self._entries))
                    commit.ClearField("checkpoint")
                    self._entries.append(Entry(commit.SerializeToString(), entry.position, entry.headers))
                self._changed.set()
                self._changed.clear()


class CommitCache:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._cached_logs: dict[tuple[Log[Commit], float, int | None], _CachedLog] = {}

    def follow_commits(self, session: Session, lang: str, from_seq: int) -> AsyncGenerator[Commit]:
        """The cached equivalent of `commits.follow_commits`."""
        return commits.iterate_commits(self._read_batches(session, lang, from_seq), from_seq)

    async def _read_batches(self, session: Session, lang: str, from_seq: int) -> AsyncGenerator[list[Entry[Commit]]]:
        async with self._acquire_log(session, lang, RECENT_COMMIT_COUNT) as recent_log:
            while True:
                is_behind = from_seq <= recent_log.last_evicted_seq
                async with self._acquire_log(session, lang, None if is_behind else RECENT_COMMIT_COUNT) as cached_log:
                    while is_behind == (from_seq <= recent_log.last_evicted_seq):
                        if batch := await cached_log.get_batch(from_seq):
                            from_seq = batch[-1].message.seq + 1
                            yield batch
                            await asyncio.sleep(0)

    @asynccontextmanager
    async def _acquire_log(self, session: Session, lang: str, max_count: int | None) -> AsyncIterator[_CachedLog]:
        log = subjects.get_commit_log(session.id, lang)
        # The key includes the creation time, as a slow subscriber may outlive its session and the id be reused.
        if (key := (log, session.created_unix_s, max_count)) not in self._cached_logs:
            self._cached_logs[key] = _CachedLog(self._bus, log, max_count)
        cached_log = self._cached_logs[key]
        cached_log.subscriber_count += 1
        try:
            yield cached_log
        finally:
            cached_log.subscriber_count -= 1
            if not cached_log.subscriber_count:
                del self._cached_logs[key]
                await cancel_and_wait([cached_log.reader_task])
