"""The bus interface: durable logs, and calls with streamed replies."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from google.protobuf.message import DecodeError, Message

from livesub.errors import LivesubError
from livesub.runtime import tracing
from livesub.runtime.tasks import TaskSet
from livesub.runtime.tracing import Headers

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 1_000_000  # NATS allows 1 MiB, including headers.

type RawHandler = Callable[[bytes, Headers], AsyncGenerator[bytes]]


@dataclass(frozen=True)
class Entry[T]:
    message: T
    position: int  # Increases within a log, not always by one.
    headers: Headers


@dataclass(frozen=True)
class Log[M: Message]:
    subject: str
    message_type: type[M]

    def decode_entry(self, entry: Entry[bytes]) -> Entry[M]:
        try:
            return Entry(self.message_type.FromString(entry.message), entry.position, entry.headers)
        except DecodeError:
            raise LivesubError(f"a message on {self.subject} is not a {self.message_type.__name__}") from None


class Bus(ABC):
    """Adds message types, tracing and error handling to a back end that transports bytes."""

    warming_up = False  # While true, callers prefer other replicas.
    is_distributed = False  # Whether other processes can share the bus.
    is_durable = False  # Whether its logs outlive this process.
    holder = ""  # The id on this process's lease.

    def __init__(self) -> None:
        self.tasks = TaskSet()  # The back end's background tasks. The bus is unusable after one fails.

    async def append_message[M: Message](self, target: Log[M], message: M, *, after: int | None = None) -> int:
        """Store `message` and return its position. With `after`, the log must end at that position (0: be empty)."""
        return await self._append_bytes(target.subject, _encode_message(message), tracing.get_trace_headers(), after)

    async def read_log[M: Message](self, source: Log[M], after: int = 0) -> AsyncGenerator[list[Entry[M]]]:
        """Follow `source` from position `after`. A batch contains the pending entries, so a reader can skip ahead."""
        async with aclosing(self._read_subject(source.subject, after)) as batches:
            async for batch in batches:
                decoded = []
                try:
                    for entry in batch:
                        decoded.append(source.decode_entry(entry))
                except LivesubError:
                    if decoded:  # Deliver the entries before the malformed one.
                        yield decoded
                    raise
                yield decoded

    async def get_last_entry[M: Message](self, source: Log[M]) -> Entry[M] | None:
        entry = await self._get_last_raw_entry(source.subject)
        return source.decode_entry(entry) if entry else None

    async def get_last_message[M: Message](self, source: Log[M]) -> M:
        """Return the last message of `source`, or a message with default values if the log is empty."""
        entry = await self.get_last_entry(source)
        return entry.message if entry else source.message_type()

    async def delete_log[M: Message](self, target: Log[M]) -> None:
        await self._delete_subject(target.subject)

    def release_entries[M: Message](self, target: Log[M], position: int) -> None:  # noqa: B027
        """Allow the back end to delete the entries up to `position`, other than the last."""

    async def register_handler[M: Message](
        self, name: str, request_type: type[M], handler: Callable[[M], AsyncGenerator[Message]]
    ) -> None:
        """Handle calls to `name`. If several processes register it, each call goes to one of them."""

        async def handle_request(request: bytes, headers: Headers) -> AsyncGenerator[bytes]:
            with tracing.start_leaf_span(name.partition(".")[0], headers):
                try:
                    async with aclosing(handler(request_type.FromString(request))) as replies:
                        async for reply in replies:
                            yield _encode_message(reply)
                except LivesubError:
                    raise
                except Exception as error:
                    log.debug("%s failed", name, exc_info=True)
                    # The caller logs the reason, and errors such as KeyError quote their input, which may be speech.
                    is_system_error = isinstance(error, RuntimeError | MemoryError | OSError)
                    reason = repr(error) if is_system_error else type(error).__name__
                    raise LivesubError(f"{name} failed: {reason}") from None

        await self._register_raw_handler(name, handle_request)

    async def call_streaming[M: Message](
        self, name: str, request: Message, reply_type: type[M], affinity: str = ""
    ) -> AsyncGenerator[M]:
        """Yield the replies. Closing the generator cancels the handler. Calls with one `affinity` prefer one server."""
        replies = self._call_raw_handler(name, _encode_message(request), tracing.get_trace_headers(), affinity)
        async with aclosing(replies):
            async for reply in replies:
                yield reply_type.FromString(reply)

    async def call_unary[M: Message](self, name: str, request: Message, reply_type: type[M], affinity: str = "") -> M:
        """Call a handler that yields exactly one reply."""
        (reply,) = [reply async for reply in self.call_streaming(name, request, reply_type, affinity)]
        return reply

    def list_served_names(self) -> set[str]:
        """Return the handler names that any process has registered. Empty unless the bus is distributed."""
        return set()

    @property
    def store_generation(self) -> int:
        """Increases when the back end has lost its logs. Readers and fenced writers can continue."""
        return 0

    @property
    def operator_retention_s(self) -> float | None:
        """The age limit of commits, if an operator has configured the store. 0 means none."""
        return None

    def is_holder_alive(self, holder: str) -> bool:
        """Return whether the lease of `holder` is valid."""
        return holder == self.holder

    @abstractmethod
    async def has_handler(self, name: str) -> bool: ...

    @abstractmethod
    async def list_session_ids(self, kind: str) -> list[str]:
        """Return the ids of the sessions that have a log of `kind`."""

    @abstractmethod
    async def delete_session(self, session_id: str) -> None:
        """Delete every log of the session."""

    @abstractmethod
    async def close(self) -> None: ...

    @property
    @abstractmethod
    def outage(self) -> str:
        """Why logs cannot be written at present, or ""."""

    @abstractmethod
    async def _append_bytes(self, subject: str, data: bytes, headers: Headers, after: int | None) -> int: ...

    @abstractmethod
    def _read_subject(self, subject: str, after: int) -> AsyncGenerator[list[Entry[bytes]]]: ...

    @abstractmethod
    async def _get_last_raw_entry(self, subject: str) -> Entry[bytes] | None: ...

    @abstractmethod
    async def _delete_subject(self, subject: str) -> None: ...

    @abstractmethod
    async def _register_raw_handler(self, name: str, handler: RawHandler) -> None: ...

    @abstractmethod
    def _call_raw_handler(
        self, name: str, request: bytes, headers: Headers, affinity: str
    ) -> AsyncGenerator[bytes]: ...


def _encode_message(message: Message) -> bytes:
    data = message.SerializeToString()
    if len(data) > MAX_MESSAGE_BYTES:
        raise LivesubError(f"a message of {len(data)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
    return data
