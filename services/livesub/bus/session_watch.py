"""Shares one reader of a session's record among its workers in this process. The record can be 1 MB."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from livesub.bus import subjects
from livesub.bus.base import Bus, Entry
from livesub.runtime.tasks import cancel_and_wait
from livesub.v1.messages_pb2 import Session


class _SharedReader:
    def __init__(self, bus: Bus, session_id: str) -> None:
        self.latest, self.changed, self.watcher_count = Entry(Session(), 0, {}), asyncio.Event(), 0
        self.task = asyncio.create_task(self._read_log(bus, session_id))
        self.task.add_done_callback(lambda _: self.changed.set())

    async def _read_log(self, bus: Bus, session_id: str) -> None:
        async with aclosing(bus.read_log(subjects.get_session_log(session_id))) as batches:
            async for batch in batches:
                self.latest = batch[-1]
                self.changed.set()
                self.changed.clear()


_readers: dict[tuple[Bus, str, float], _SharedReader] = {}


async def watch_updates(bus: Bus, session: Session) -> AsyncGenerator[Session]:
    """Yield the stored record of `session`, and the latest after each update. The caller must not modify them."""
    if (key := (bus, session.id, session.created_unix_s)) not in _readers:
        _readers[key] = _SharedReader(bus, session.id)
    (reader := _readers[key]).watcher_count += 1
    position = 0
    try:
        while True:
            if reader.latest.position > position:
                position = reader.latest.position
                # The reader may be behind `session`, which another process has sent.
                if reader.latest.message.revision >= session.revision:
                    yield reader.latest.message
            elif reader.task.done():
                reader.task.result()
            else:
                await reader.changed.wait()
    finally:
        reader.watcher_count -= 1
        if not reader.watcher_count:
            del _readers[key]
            await cancel_and_wait([reader.task])
