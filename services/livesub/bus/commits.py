"""Readers of commit logs. All text that is shown to anyone is read here, so no draft can leak."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from livesub.bus import subjects
from livesub.bus.base import Bus, Entry
from livesub.errors import ExpiredError
from livesub.runtime import tracing
from livesub.runtime.tasks import TaskSet
from livesub.v1.messages_pb2 import Commit, Session


def follow_commits(bus: Bus, session_id: str, lang: str, from_seq: int = 0) -> AsyncGenerator[Commit]:
    """Yield the commits of `lang` from `from_seq` through the one marked `last`. 0 starts at the oldest retained."""
    return iterate_commits(bus.read_log(subjects.get_commit_log(session_id, lang)), from_seq)


async def iterate_commits(batches: AsyncGenerator[list[Entry[Commit]]], from_seq: int) -> AsyncGenerator[Commit]:
    """Yield the commits in `batches` from `from_seq`, without checkpoints. Raise if a sequence number is missing."""
    async with aclosing(batches):
        async for batch in batches:
            for entry in batch:
                commit = entry.message
                commit.ClearField("checkpoint")
                if commit.seq > from_seq > 0:
                    raise ExpiredError(f"commits {from_seq} to {commit.seq - 1} are no longer retained")
                if commit.seq >= from_seq:
                    with tracing.start_leaf_span("publisher", entry.headers):
                        yield commit
                    from_seq = commit.seq + 1
                if commit.last:
                    return


async def follow_languages(bus: Bus, session_id: str, langs: Sequence[str]) -> AsyncGenerator[Commit]:
    """Yield the commits of all `langs` in arrival order. A reader's error is raised after the commits before it."""
    received: asyncio.Queue[Commit | Exception] = asyncio.Queue(maxsize=64)

    async def forward_commits(lang: str) -> None:
        try:
            async with aclosing(follow_commits(bus, session_id, lang, 1)) as commits:
                async for commit in commits:
                    await received.put(commit)
        except Exception as error:
            await received.put(error)

    readers, unfinished_count = TaskSet(), len(langs)
    try:
        for lang in langs:
            readers.start_task(forward_commits(lang))
        while unfinished_count:
            if isinstance(item := await received.get(), Exception):
                raise item
            unfinished_count -= item.last
            yield item
    finally:
        await readers.cancel_tasks()


async def get_next_seq(bus: Bus, session_id: str, lang: str) -> int:
    """Return the sequence number of the next commit, or of the last commit if the log has ended."""
    latest = await bus.get_last_message(subjects.get_commit_log(session_id, lang))
    return latest.seq + (not latest.last)


async def watch_session(bus: Bus, session_id: str) -> AsyncGenerator[Session]:
    """Yield the current session record, and the latest record after each update."""
    async with aclosing(bus.read_log(subjects.get_session_log(session_id))) as batches:
        async for batch in batches:
            yield batch[-1].message
