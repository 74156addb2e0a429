"""An asynchronous client of the gRPC API. It imports no model library."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from livesub.config.limits import MAX_MESSAGE_BYTES
from livesub.errors import ForbiddenError, LivesubError, OverloadedError, TooLargeError, UnavailableError, UsageError
from livesub.runtime.retry import Backoff
from livesub.runtime.tasks import TaskSet
from livesub.transport.grpc_status import STATUS_CODES
from livesub.v1.api_pb2 import (
    NamedOutput,
    Output,
    Plan,
    Status,
    SubscribeRequest,
    Target,
    Text,
    TranscriptRequest,
    TranslateRequest,
)
from livesub.v1.api_pb2_grpc import GatewayStub, PublisherStub, SessionsStub
from livesub.v1.messages_pb2 import Commit, Session, TimedWords, Word

__all__ = ["Client", "Commit", "Output", "Plan", "Session", "Status", "TimedWords", "Word"]

MAX_PCM_BYTES = 64_000  # Per message.
CONNECT_TIMEOUT_MS = 2000
# Keepalive timeouts. Only a subscription can resume, so other calls wait longer.
SUBSCRIPTION_TIMEOUT_MS, CALL_TIMEOUT_MS = 3000, 20_000
INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.1, 2.0
BACKOFF_RESET_S = 10  # A subscription that lasts this long resets the back-off, even if it received no commit.

_ERRORS: dict[grpc.StatusCode, type[LivesubError]] = {
    grpc.StatusCode.UNAUTHENTICATED: ForbiddenError,
    grpc.StatusCode.CANCELLED: UnavailableError,  # The server is stopping.
    **{code: error for error, code in STATUS_CODES.items()},
}


class _ChannelPool:
    """One channel per address. Calls use the same server until it becomes unavailable."""

    def __init__(self, addresses: Iterable[str], credentials: grpc.ChannelCredentials | None, timeout_ms: int) -> None:
        options = [
            ("grpc.keepalive_time_ms", timeout_ms // 3),
            ("grpc.keepalive_timeout_ms", timeout_ms * 2 // 3),
            ("grpc.http2.ping_timeout_ms", timeout_ms * 2 // 3),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.min_reconnect_backoff_ms", CONNECT_TIMEOUT_MS),  # Despite its name, the connect timeout.
            ("grpc.initial_reconnect_backoff_ms", round(1000 * INITIAL_RETRY_DELAY_S)),
            ("grpc.max_reconnect_backoff_ms", round(1000 * MAX_RETRY_DELAY_S)),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self._channels = [
            grpc.aio.secure_channel(address, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(address, options)
            for address in addresses
        ]

    @contextlib.asynccontextmanager
    async def select_channel(self) -> AsyncIterator[grpc.aio.Channel]:
        """Yield the first channel that connects, or else the last. Convert gRPC errors to `livesub.errors`."""
        for channel in list(self._channels):
            if await _try_connect(channel):
                break
        try:
            yield channel
        except grpc.aio.AioRpcError as rpc_error:
            error = _ERRORS.get(rpc_error.code(), LivesubError)(rpc_error.details() or rpc_error.code().name)
            if isinstance(error, UnavailableError):
                self._channels.remove(channel)
                self._channels.append(channel)
            raise error from None

    async def close(self) -> None:
        for channel in list(self._channels):
            await channel.close()


async def _try_connect(channel: grpc.aio.Channel) -> bool:
    pending = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)
    while (state := channel.get_state(try_to_connect=True)) in pending:
        await channel.wait_for_state_change(state)
    return state == grpc.ChannelConnectivity.READY


class _StatusPreservingCall:
    """Wraps a call's private `_cython_call`, for which pyproject.toml bounds grpcio's version.

    When a write races with the end of the call, grpc.aio overwrites the server's status with an internal error.
    This discards that error. See https://github.com/grpc/grpc/issues/36066.
    """

    def __init__(self, cython_call: object) -> None:
        self._cython_call = cython_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cython_call, name)

    def set_internal_error(self, _: str) -> None:
        pass


class Client:
    """Use it in `async with`. Each address is `host:port`; several must share one NATS.

    `tls` enables TLS with gRPC's default root certificates; `root_certificates` (PEM) enables it with others.
    Failures are raised as the types in `livesub.errors`. Only `subscribe` retries.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *spares: str,
        token: str | None = None,
        tls: bool = False,
        root_certificates: bytes | None = None,
    ) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise UsageError("the token contains a line break, or another character that is invalid in a header")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        secure = tls or root_certificates is not None
        credentials = grpc.ssl_channel_credentials(root_certificates) if secure else None
        self._call_channels = _ChannelPool((address, *spares), credentials, CALL_TIMEOUT_MS)
        self._subscription_channels = _ChannelPool((address, *spares), credentials, SUBSCRIPTION_TIMEOUT_MS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._call_channels.close()
        await self._subscription_channels.close()

    def translate(
        self, pcm: bytes | Iterable[bytes] | AsyncIterable[bytes], session: Session | None = None
    ) -> AsyncGenerator[Commit]:
        """Open a session, send it 16 kHz mono 16-bit little-endian audio, and yield its commits."""

        async def generate_requests() -> AsyncGenerator[TranslateRequest]:
            async for chunk in _iterate_async([pcm] if isinstance(pcm, bytes) else pcm):
                for start in range(0, len(chunk), MAX_PCM_BYTES):
                    yield TranslateRequest(pcm=chunk[start : start + MAX_PCM_BYTES])

        return self._stream_translation(session or Session(), generate_requests())

    def translate_words(
        self, words: Iterable[TimedWords] | AsyncIterable[TimedWords], session: Session | None = None
    ) -> AsyncGenerator[Commit]:
        """Like `translate`, but send the final words of your own recogniser instead of audio."""
        requested = Session(timed_words=True)
        requested.MergeFrom(session or Session())
        return self._stream_translation(
            requested, (TranslateRequest(words=batch) async for batch in _iterate_async(words))
        )

    async def subscribe(
        self, session_id: str, lang: str, from_seq: int = 0, *, retry_s: float = 60
    ) -> AsyncGenerator[Commit]:
        """Yield each commit once and in order, through the one marked `last`. Then raise its error, if any.

        Reconnects, to each address in turn, until it has failed for `retry_s`.
        """
        request = SubscribeRequest(session_id=session_id, lang=lang, from_seq=from_seq)
        backoff = Backoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S, jitter=True)
        while True:
            initial_seq, connected_at = request.from_seq, float("inf")
            try:
                async with self._subscription_channels.select_channel() as channel:
                    connected_at = time.monotonic()
                    call = PublisherStub(channel).Subscribe(request, metadata=self._metadata)
                    with contextlib.ExitStack() as cleanup:
                        cleanup.callback(call.cancel)
                        async for commit in call:
                            request.from_seq = commit.seq + 1
                            yield commit
                            if commit.error:
                                raise LivesubError(commit.error)
                return
            except UnavailableError, OverloadedError:  # Overloaded: at the subscriber limit, or a write timeout.
                progressed = request.from_seq != initial_seq or time.monotonic() - connected_at > BACKOFF_RESET_S
                if progressed or not backoff.retry_count:
                    backoff.reset()
                if backoff.elapsed_s >= retry_s:
                    raise
            await asyncio.sleep(backoff.get_next_delay())

    async def transcript(self, session_id: str, lang: str, format: str = "text", allow_partial: bool = False) -> str:
        """Return the text committed so far, as text, jsonl, srt, vtt or ttml."""
        request = TranscriptRequest(session_id=session_id, lang=lang, format=format, allow_partial=allow_partial)
        async with self._call_channels.select_channel() as channel:
            chunks = PublisherStub(channel).Transcript(request, metadata=self._metadata)
            return "".join([chunk.text async for chunk in chunks])

    async def create(self, plan: Plan) -> Status:
        """Create a session, and return once its models are loaded."""
        return await self._call_for_status("Create", plan)

    async def sessions(self) -> list[Status]:
        statuses: list[Status] = []
        while page := (
            await self._call_method("List", Target(session_id=statuses[-1].id if statuses else ""))
        ).sessions:
            statuses += page
        return statuses

    async def get(self, session_id: str) -> Status:
        return await self._call_for_status("Get", Target(session_id=session_id))

    async def end(self, session_id: str) -> Status:
        """Commit the last words and end the session. Its text is retained."""
        return await self._call_for_status("End", Target(session_id=session_id))

    async def delete(self, session_id: str) -> None:
        """End the session and delete its text."""
        await self._call_method("Delete", Target(session_id=session_id))

    async def add_language(self, session_id: str, lang: str) -> Status:
        return await self._call_for_status("AddLanguage", Target(session_id=session_id, lang=lang))

    async def remove_language(self, session_id: str, lang: str) -> Status:
        return await self._call_for_status("RemoveLanguage", Target(session_id=session_id, lang=lang))

    async def mute(self, session_id: str, lang: str) -> Status:
        return await self._call_for_status("Mute", Target(session_id=session_id, lang=lang))

    async def unmute(self, session_id: str, lang: str) -> Status:
        return await self._call_for_status("Unmute", Target(session_id=session_id, lang=lang))

    async def clear(self, session_id: str, lang: str) -> Status:
        return await self._call_for_status("Clear", Target(session_id=session_id, lang=lang))

    async def set_glossary(self, session_id: str, text: str) -> Status:
        return await self._call_for_status("SetGlossary", Text(session_id=session_id, text=text))

    async def set_blocklist(self, session_id: str, text: str) -> Status:
        return await self._call_for_status("SetBlocklist", Text(session_id=session_id, text=text))

    async def remove_glossary(self, session_id: str) -> Status:
        return await self._call_for_status("RemoveGlossary", Target(session_id=session_id))

    async def remove_blocklist(self, session_id: str) -> Status:
        return await self._call_for_status("RemoveBlocklist", Target(session_id=session_id))

    async def set_output(self, session_id: str, name: str, output: Output | None) -> Status:
        """Add or replace the output `name`, or remove it if `output` is None."""
        return await self._call_for_status("SetOutput", NamedOutput(session_id=session_id, name=name, output=output))

    async def _call_for_status(self, method: str, request: Message) -> Status:
        status: Status = await self._call_method(method, request)
        return status

    async def _call_method(self, method: str, request: Message) -> Any:
        if request.ByteSize() > MAX_MESSAGE_BYTES:  # gRPC's status for this is the same as for an overload.
            raise TooLargeError(f"the request is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        async with self._call_channels.select_channel() as channel:
            return await getattr(SessionsStub(channel), method)(request, metadata=self._metadata)

    async def _stream_translation(
        self, session: Session, requests: AsyncIterable[TranslateRequest]
    ) -> AsyncGenerator[Commit]:
        opened, input_errors = asyncio.Event(), list[Exception]()

        async def send_requests() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # Reading the replies raises it.
                await call.write(TranslateRequest(session=session))
                await opened.wait()
                async for request in _catch_errors(requests, input_errors):
                    await call.write(request)
                await call.done_writing()

        async with self._call_channels.select_channel() as channel:
            call = GatewayStub(channel).Translate(metadata=self._metadata)
            call._cython_call = _StatusPreservingCall(call._cython_call)
            tasks = TaskSet()
            tasks.start_task(send_requests()).add_done_callback(lambda _: tasks.failure and call.cancel())
            try:
                async for reply in call:
                    opened.set()
                    if reply.HasField("commit"):
                        yield reply.commit
            except asyncio.CancelledError:  # Also how a read reports `call.cancel()`.
                if not tasks.failure or ((reader := asyncio.current_task()) and reader.cancelling()):
                    raise
            finally:
                call.cancel()
                await tasks.cancel_tasks()
        if tasks.failure:
            raise tasks.failure
        if input_errors:  # Raised only now, after the preceding input has been translated.
            raise input_errors[0]


async def _catch_errors[T](items: AsyncIterable[T], input_errors: list[Exception]) -> AsyncGenerator[T]:
    try:
        async for item in items:
            yield item
    except Exception as error:
        input_errors.append(error)


async def _iterate_async[T](items: Iterable[T] | AsyncIterable[T]) -> AsyncGenerator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
