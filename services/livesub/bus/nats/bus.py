"""The NATS back end: logs in JetStream, calls over core NATS."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Self

import nats.errors
from google.protobuf.message import Message
from nats.aio.client import Client
from nats.js.api import Header
from nats.js.errors import APIError, NoStreamResponseError, ServiceUnavailableError

from livesub.bus.base import Bus, Entry, Log, RawHandler
from livesub.bus.nats.calls import NatsCalls
from livesub.bus.nats.connection import connect_client, get_server_addresses
from livesub.bus.nats.errors import translate_nats_errors
from livesub.bus.nats.reader import read_subject
from livesub.bus.nats.streams import STREAM_NOT_FOUND_CODE, WRONG_LAST_SEQUENCE_CODES, StreamTable, get_stream_name
from livesub.bus.subjects import RETENTION, get_log_kind, get_session_id
from livesub.errors import ConflictError, UnavailableError
from livesub.runtime.tracing import Headers

SHARED_SCOPE = "shared"
ATTEMPT_TIMEOUT_S, LOOKUP_TIMEOUT_S, RETRY_INTERVAL_S = 1, 10, 0.1
WRITE_ID_HEADER = "Livesub-Write"
DUPLICATE_IN_FLIGHT_CODE = 10158
STORAGE_ERROR_CODES = (10002, 10023, 10047, 10077)  # A limit of the account, the server, the disk or the stream.
MONITOR_INTERVAL_S = 1


class NatsBus(Bus):
    """Appends and reads are retried for up to `outage_timeout_s` while the server is unreachable."""

    is_distributed = is_durable = True

    def __init__(self, client: Client, replicas: int, outage_timeout_s: float) -> None:
        super().__init__()
        self._client, self._outage_timeout_s = client, outage_timeout_s
        self._jetstream = client.jetstream(timeout=ATTEMPT_TIMEOUT_S)
        self._calls = NatsCalls(client, SHARED_SCOPE, self.tasks, lambda: self.warming_up)
        self.holder = self._calls.leases.holder
        self._streams = StreamTable(client, replicas)
        self._storage_errors: dict[object, str] = {}  # By request that is being retried.

    @classmethod
    async def connect(cls, url: str, replicas: int = 1, outage_timeout_s: float = 600, **options: Any) -> Self:
        bus = cls(client := await connect_client(url, **options), replicas, outage_timeout_s)
        try:
            await bus._streams.verify_streams()
        except nats.errors.Error as error:
            await client.close()
            addresses = get_server_addresses(url)
            cause = "lacks storage" if _is_storage_error(error) else "needs JetStream (nats-server -js)"
            raise UnavailableError(f"NATS at {addresses} {cause}: {error}") from error
        await bus._calls.start_listening()
        bus.tasks.start_task(bus._monitor_streams())
        return bus

    async def has_handler(self, name: str) -> bool:
        return bool(await self._calls.find_servers(name))

    def list_served_names(self) -> set[str]:
        return self._calls.list_served_names()

    def is_holder_alive(self, holder: str) -> bool:
        return self._calls.leases.is_holder_alive(holder)

    def isolate_calls(self) -> None:
        """Restrict later calls and handlers to this connection, so that no other process takes part in them."""
        self._calls.scope = uuid.uuid4().hex

    @property
    def outage(self) -> str:
        if not self._client.is_connected:
            return "not connected to NATS"
        if not self._streams.is_verified:
            return "NATS does not provide the streams"
        return next(iter(self._storage_errors.values()), "")

    @property
    def store_generation(self) -> int:
        return self._streams.generation

    @property
    def operator_retention_s(self) -> float | None:
        return self._streams.operator_retention_s

    async def close(self) -> None:
        await self._calls.close()
        with contextlib.suppress(OSError, RuntimeError):  # Closing flushes to a server that may be unreachable.
            await self._client.close()

    async def list_session_ids(self, kind: str) -> list[str]:
        stream, subjects = get_stream_name(kind), RETENTION[kind].subjects
        info = await self._retry_lookup(lambda: self._jetstream.stream_info(stream, subjects_filter=subjects))
        return [get_session_id(subject) for subject in info.state.subjects or ()]

    async def delete_session(self, session_id: str) -> None:
        for retention in RETENTION.values():
            await self._delete_subject(retention.subjects.replace("*", session_id, 1))

    async def _monitor_streams(self) -> None:
        """Detect the loss of the store even while this process is idle."""
        while True:
            await asyncio.sleep(MONITOR_INTERVAL_S)
            with contextlib.suppress(UnavailableError):
                await self._retry_request(lambda: self._has_new_stream("commit"), 0)

    async def _has_new_stream(self, kind: str) -> bool:
        """Detect a stream that was deleted while the connection stayed up."""
        if is_new := await self._streams.fetch_offset(kind, ATTEMPT_TIMEOUT_S) != self._streams.offsets[kind]:
            self._streams.invalidate_offsets()
        return is_new

    async def _append_bytes(self, subject: str, data: bytes, headers: Headers, after: int | None) -> int:
        # The message id makes a retry idempotent. Writers that race for one position share it, because a cluster
        # (NATS 2.9 at least) checks the expected position before replication, so two concurrent writes can both pass.
        write_id, kind = uuid.uuid4().hex, get_log_kind(subject)
        all_headers = {
            **headers,
            WRITE_ID_HEADER: write_id,
            Header.MSG_ID.value: f"{subject}@{after}" if after else write_id,
        }

        async def publish_message() -> int:
            offset = self._streams.offsets[kind]
            if after is not None:
                sequence = max(0, after - offset)
                if 0 < after < offset:  # The log's end was written before NATS lost its store.
                    restored, restored_sequence = await self._streams.fetch_last_entry(subject, ATTEMPT_TIMEOUT_S)
                    sequence = restored_sequence if restored and restored.position == after else 0
                all_headers[Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value] = str(sequence)
            try:
                ack = await self._jetstream.publish(subject, data, headers=all_headers)
                if not (after and ack.duplicate):
                    return ack.seq + offset
            except APIError as error:
                if error.err_code not in WRONG_LAST_SEQUENCE_CODES:
                    raise
            # An earlier attempt may have been stored although its acknowledgement was lost.
            if (last := await self._get_last_raw_entry(subject)) and last.headers.get(WRITE_ID_HEADER) == write_id:
                return last.position
            if await self._has_new_stream(kind) or offset != self._streams.offsets[kind]:
                raise NoStreamResponseError
            raise ConflictError(f"{subject} has another writer")

        position = await self._retry_request(publish_message, self._outage_timeout_s)
        self._streams.recent_writes.record_entry(subject, Entry(data, position, {WRITE_ID_HEADER: write_id}), after)
        return position

    async def append_message[M: Message](self, target: Log[M], message: M, *, after: int | None = None) -> int:
        position = await super().append_message(target, message, after=after)
        if getattr(message, "last", False):  # Its session may be deleted by another process.
            self._streams.recent_writes.forget_subject(target.subject)
        return position

    def _read_subject(self, subject: str, after: int) -> AsyncGenerator[list[Entry[bytes]]]:
        return read_subject(self._client, self._streams, subject, after, self._outage_timeout_s)

    async def _get_last_raw_entry(self, subject: str) -> Entry[bytes] | None:
        return (await self._retry_lookup(lambda: self._streams.fetch_last_entry(subject, ATTEMPT_TIMEOUT_S)))[0]

    async def _delete_subject(self, subject: str) -> None:
        stream = get_stream_name(get_log_kind(subject))
        self._streams.recent_writes.forget_subject(subject)
        await self._retry_lookup(lambda: self._jetstream.purge_stream(stream, subject=subject))

    async def _register_raw_handler(self, name: str, handler: RawHandler) -> None:
        await self._calls.register_handler(name, handler)

    def _call_raw_handler(self, name: str, request: bytes, headers: Headers, affinity: str) -> AsyncGenerator[bytes]:
        return self._calls.call_handler(name, request, headers, affinity)

    async def _retry_lookup[T](self, request: Callable[[], Awaitable[T]]) -> T:
        return await self._retry_request(request, min(self._outage_timeout_s, LOOKUP_TIMEOUT_S))

    async def _retry_request[T](self, request: Callable[[], Awaitable[T]], timeout_s: float) -> T:
        """Retry `request` after transient errors. Raise `UnavailableError` after `timeout_s`."""
        deadline = time.monotonic() + max(timeout_s, ATTEMPT_TIMEOUT_S)
        try:
            while time.monotonic() < deadline:
                with translate_nats_errors():
                    try:
                        if self._client.is_connected:
                            if not self._streams.is_verified:
                                await self._streams.verify_streams(ATTEMPT_TIMEOUT_S)
                            return await request()
                    except APIError as error:
                        if not self._handle_transient_error(error, request):
                            raise
                    except NoStreamResponseError:
                        self._streams.invalidate_offsets()
                    except nats.errors.Error:
                        pass
                await asyncio.sleep(RETRY_INTERVAL_S)
            raise UnavailableError(self._storage_errors.get(request, "NATS stopped answering"))
        finally:
            self._storage_errors.pop(request, None)

    def _handle_transient_error(self, error: APIError, request: object) -> bool:
        """Return whether a retry of `request` may succeed."""
        if _is_storage_error(error):
            self._storage_errors[request] = f"NATS lacks storage: {error.description}"
            return True
        if error.err_code == STREAM_NOT_FOUND_CODE:
            self._streams.invalidate_offsets()
            return True
        return isinstance(error, ServiceUnavailableError) or error.err_code == DUPLICATE_IN_FLIGHT_CODE


def _is_storage_error(error: Exception) -> bool:
    return isinstance(error, APIError) and error.err_code in STORAGE_ERROR_CODES
