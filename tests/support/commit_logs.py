"""Direct writes to a commit log, for tests of its readers."""

import asyncio
import contextlib
from unittest import mock

from livesub.app.server import Server
from livesub.bus import subjects
from livesub.v1.messages_pb2 import Commit, Session
from tests.support.scripted import create_scripted_container


class CommitLogWriter:
    def __init__(self, bus, lang="de", session_id="talk"):
        self.bus, self.lang, self.session_id, self.seq = bus, lang, session_id, 0

    async def create_session(self, **fields):
        session = Session(**{"id": self.session_id, "target_langs": [self.lang], **fields})
        await self.bus.append_message(subjects.get_session_log(self.session_id), session)

    async def append_commit(self, text="", **fields):
        self.seq += 1
        commit = Commit(lang=self.lang, seq=self.seq, text=text, **fields)
        await self.bus.append_message(subjects.get_commit_log(self.session_id, self.lang), commit)


@contextlib.asynccontextmanager
async def run_publisher(bus, **settings):
    """Run a standalone publisher on `bus`."""
    with mock.patch("livesub.app.server.open_bus", lambda *_: contextlib.nullcontext(bus)):
        async with Server(create_scripted_container(**settings), ["publisher"]) as server:
            yield server


async def wait_for_condition(condition, timeout_s=30):
    """Poll the synchronous `condition` until it is true. Raise `TimeoutError` after `timeout_s`."""
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
