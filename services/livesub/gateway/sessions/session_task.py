"""Runs a session as its own task, so that it can outlive the reader of its commits."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

from livesub.bus import commits
from livesub.bus.base import Bus
from livesub.errors import LivesubError, UnavailableError
from livesub.gateway.sessions.running_session import InputProducer, RunningSession
from livesub.runtime.tasks import TaskSet, wait_for_first
from livesub.v1.messages_pb2 import Commit


class SessionTask:
    def __init__(self, running: RunningSession, producer: InputProducer, tasks: TaskSet) -> None:
        self.running = running
        self._opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._abort_reasons = asyncio.Queue[str]()
        self.outcome = tasks.start_task(self._run_session(producer), isolated=True)

    @property
    def has_ended(self) -> bool:
        return self.outcome.done()

    def add_end_callback(self, callback: Callable[[], object]) -> None:
        self.outcome.add_done_callback(lambda _: callback())

    async def wait_until_open(self) -> None:
        """Wait until the models are loaded. Raise the session's error if it fails first."""
        futures: list[asyncio.Future[Any]] = [self._opened, self.outcome]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not self._opened.done():
            await self.wait_until_ended()

    async def wait_until_ended(self) -> None:
        """Wait for the session's end, and raise its error if it failed."""
        await asyncio.wait([self.outcome])
        if self.outcome.cancelled():
            raise UnavailableError("the server is stopping")
        if error := self.outcome.result():
            raise error

    async def follow_commits(self) -> AsyncGenerator[Commit]:
        """Yield the commits of all languages, then raise the session's error if it failed."""
        await self.wait_until_open()
        async with contextlib.aclosing(self.running.follow_commits()) as stream:
            async for commit in stream:
                yield commit
        await self.wait_until_ended()

    def abort_session(self, reason: str) -> None:
        """Fail the session without waiting for its last words, which a hung or absent worker never commits."""
        self._abort_reasons.put_nowait(reason)

    async def _raise_on_abort(self) -> None:
        raise LivesubError(await self._abort_reasons.get())

    async def _run_session(self, producer: InputProducer) -> LivesubError | None:
        """Return an expected error instead of raising it, so that it is not logged as a task failure."""
        try:
            async with self.running:
                self._opened.set_result(None)
                await wait_for_first(self.running.run_session(producer), self._raise_on_abort())
        except LivesubError as error:
            return error
        return None


class SessionHandle:
    """A session that a protocol adapter drives chunk by chunk.

    Read its commits either in lockstep, with `wait_for_commits` and `finish_session`, or with `follow_commits`.
    """

    def __init__(self, bus: Bus, task: SessionTask, input_ended: asyncio.Event) -> None:
        self._task, self.session = task, task.running.session
        self.send_audio, self.send_words = task.running.send_audio, task.running.send_words
        self.follow_commits, self.end_input = task.follow_commits, input_ended.set
        self._streams = {
            lang: commits.follow_commits(bus, self.session.id, lang, 1) for lang in self.session.target_langs
        }
        self._returned_seqs = dict.fromkeys(self._streams, 0)

    async def wait_for_commits(self) -> list[Commit]:
        """Wait until every complete chunk is translated, and return the new commits. Not for a live session."""
        latest_seqs, new_commits = await self._task.running.wait_until_translated(), []
        for lang, stream in self._streams.items():
            while self._returned_seqs[lang] < latest_seqs.get(lang, 0):
                new_commits.append(commit := await anext(stream))
                self._returned_seqs[lang] = commit.seq
        return new_commits

    async def finish_session(self) -> list[Commit]:
        """End the input and return the remaining commits, or raise the session's error."""
        self.end_input()
        await self._task.wait_until_ended()
        return [commit for stream in self._streams.values() async for commit in stream if not commit.last]

    async def aclose(self) -> None:
        for stream in self._streams.values():
            with contextlib.suppress(LivesubError):
                await stream.aclose()
