"""The publisher service: sends commits to subscribers, in order."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import grpc

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.session_languages import resolve_logged_lang
from livesub.bus.session_store import load_session
from livesub.bus.status_store import load_status
from livesub.config.plans import LayoutOptions
from livesub.errors import ExpiredError, UsageError
from livesub.publisher.commit_cache import CommitCache
from livesub.subtitles import formats
from livesub.transport import grpc_status
from livesub.transport.sse import WriteTimeoutError, write_with_timeout
from livesub.v1.api_pb2 import SubscribeRequest, Text, TranscriptRequest
from livesub.v1.api_pb2_grpc import PublisherServicer
from livesub.v1.messages_pb2 import Commit, Session

TRANSCRIPT_CHUNK_LENGTH = 200_000


class Subscription:
    """One language of an existing session."""

    def __init__(self, cache: CommitCache, session: Session, lang: str, latest_commit: Commit) -> None:
        self._cache, self._session = cache, session
        self.lang = lang
        self.latest_commit = latest_commit  # At subscription time; empty if there was none.

    def follow_commits(self, from_seq: int) -> AsyncGenerator[Commit]:
        return self._cache.follow_commits(self._session, self.lang, from_seq)

    async def render_transcript(self, format_name: str, layout: LayoutOptions, allow_partial: bool = False) -> str:
        """Render the commits up to `latest_commit`. Unless `allow_partial`, raise if the first have expired."""
        if format_name not in formats.FORMATS:
            raise UsageError(f"the format must be one of {', '.join(formats.FORMATS)}")
        commits = []
        if self.latest_commit.seq:
            async with aclosing(self.follow_commits(0 if allow_partial else 1)) as log:
                async for commit in log:
                    commits.append(commit)
                    if commit.seq >= self.latest_commit.seq:
                        break
        return await asyncio.to_thread(formats.render_document, format_name, self.lang, commits, layout)


class Publisher(PublisherServicer):
    def __init__(self, bus: Bus) -> None:
        self._bus, self._cache = bus, CommitCache(bus)

    async def get_subscription(self, session_id: str, lang: str) -> Subscription:
        lang = resolve_logged_lang(session := await load_session(self._bus, session_id), lang)
        commit_log = subjects.get_commit_log(session_id, lang)
        if not (latest_commit := await self._bus.get_last_message(commit_log)).seq and await self._is_closed(session):
            latest_commit = await self._bus.get_last_message(commit_log)  # It may have closed just now.
            if not latest_commit.seq:
                raise ExpiredError(f"the text of session {session_id} is no longer retained")
        return Subscription(self._cache, session, lang, latest_commit)

    async def _is_closed(self, session: Session) -> bool:
        is_terminal = (await load_status(self._bus, session)).state.is_terminal
        return is_terminal and not await self._bus.get_last_entry(subjects.get_owner_log(session.id))

    async def Transcript(self, request: TranscriptRequest, context: grpc_status.Context) -> AsyncGenerator[Text]:
        subscription = await self.get_subscription(request.session_id, request.lang)
        text = await subscription.render_transcript(request.format or "text", LayoutOptions(), request.allow_partial)
        for start in range(0, len(text), TRANSCRIPT_CHUNK_LENGTH):
            yield Text(text=text[start : start + TRANSCRIPT_CHUNK_LENGTH])

    async def Subscribe(self, request: SubscribeRequest, context: grpc_status.Context) -> None:
        subscription = await self.get_subscription(request.session_id, request.lang)
        try:
            async with aclosing(subscription.follow_commits(request.from_seq)) as log:
                async for commit in log:
                    await write_with_timeout(context.write(commit))
        except WriteTimeoutError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{error}: resume with from_seq")
