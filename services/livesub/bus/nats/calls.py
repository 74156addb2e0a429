"""Remote calls with streamed replies and cancellation, over core NATS.

The caller selects a process whose lease lists the handler's name, and each side publishes to the other's subject.
A call stays open while both leases list it with the same reply count, so neither side waits for a dead peer or a
lost message. A call to a handler in the same process bypasses NATS.
"""

import asyncio
import contextlib
import itertools
import time
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, field

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from livesub.bus.base import RawHandler
from livesub.bus.nats.leases import RENEW_INTERVAL_S, Lease, LeaseTable
from livesub.errors import ConflictError, LivesubError, OverloadedError, UnavailableError, UsageError
from livesub.runtime.tasks import TaskSet
from livesub.runtime.tracing import Headers

KIND_HEADER, CALL_HEADER, NAME_HEADER, COUNT_HEADER = "Livesub-Kind", "Livesub-Call", "Livesub-Name", "Livesub-Count"
ERRORS_BY_KIND = {
    "failed": LivesubError,
    "wrong-use": UsageError,
    "unavailable": UnavailableError,
    "overloaded": OverloadedError,
    "conflict": ConflictError,
}


@dataclass
class _RpcStream:
    """One end of a call. Only the caller uses `inbox`, and only the server has a `handler_task`."""

    id: str
    name: str
    peer: str
    reply_count: int = 0
    confirmed_at: float = field(default_factory=time.monotonic)
    inbox: asyncio.Queue[tuple[str, bytes]] = field(default_factory=asyncio.Queue)
    handler_task: asyncio.Task[None] | None = None

    def abort_call(self) -> None:
        if not self.handler_task:
            self.inbox.put_nowait(("lost", b""))
        elif not self.handler_task.cancelling():
            self.handler_task.cancel()


class NatsCalls:
    def __init__(self, client: Client, scope: str, tasks: TaskSet, is_warming_up: Callable[[], bool]) -> None:
        self._client, self.scope, self._tasks, self._is_warming_up = client, scope, tasks, is_warming_up
        self.leases = LeaseTable(client, self._build_lease, self._get_reply_counts, self._confirm_calls)
        self._call_numbers = itertools.count()
        self._handlers: dict[str, RawHandler] = {}
        self._outgoing: dict[str, _RpcStream] = {}
        self._incoming: dict[str, _RpcStream] = {}
        self._handling_counts = Counter[str]()  # Running handlers, by name.
        self._calling_counts = Counter[tuple[str, str]]()  # This process's open calls, by name and server.

    async def start_listening(self) -> None:
        await self._client.subscribe(_get_call_subject(self.leases.holder), cb=self._receive_message)
        await self.leases.start_listening()
        self._tasks.start_task(self._monitor_leases())

    async def close(self) -> None:
        self._handlers.clear()
        await self.leases.publish_lease()  # The callers that are cancelled next must retry on another server.
        await self._tasks.cancel_tasks()
        await self.leases.publish_lease(Lease(self.leases.holder, given_up=True))

    async def register_handler(self, name: str, handler: RawHandler) -> None:
        self._handlers[f"{self.scope}.{name}"] = handler
        await self.leases.publish_lease()

    def list_served_names(self) -> set[str]:
        names = (name.partition(".") for lease in self.leases.list_leases() for name in lease.serves)
        return {name for scope, _, name in names if scope == self.scope}

    async def find_servers(self, name: str) -> list[Lease]:
        """Return the leases that list `name`. If there is none, wait two renewal intervals for one."""
        deadline, scoped_name = time.monotonic() + 2 * RENEW_INTERVAL_S, f"{self.scope}.{name}"
        while True:
            servers = [lease for lease in self.leases.list_leases() if scoped_name in lease.serves]
            if servers or time.monotonic() > deadline:
                return servers
            await asyncio.sleep(0.01)

    async def call_handler(self, name: str, request: bytes, headers: Headers, affinity: str) -> AsyncGenerator[bytes]:
        if not self._client.is_connected or self._tasks.failure:
            raise UnavailableError("the connection to NATS is lost")
        if not (servers := await self.find_servers(name)):
            raise UnavailableError(f"no {name.partition('.')[0]} service is running")
        call_id, name = f"{self.leases.holder}.{next(self._call_numbers)}", f"{self.scope}.{name}"
        server = self._select_server(servers, name, affinity, call_id)
        if server == self.leases.holder:
            replies = self._run_local_handler(name, request, headers)
        else:
            replies = self._call_remote_handler(_RpcStream(call_id, name, server), request, headers)
        with _count_active(self._calling_counts, (name, server)):
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    yield reply

    async def _run_local_handler(self, name: str, request: bytes, headers: Headers) -> AsyncGenerator[bytes]:
        if not (handler := self._handlers.get(name)):
            raise UnavailableError(f"the {_get_service_name(name)} service is stopping")
        with _count_active(self._handling_counts, name):
            async with contextlib.aclosing(handler(request, headers)) as replies:
                async for reply in replies:
                    yield reply

    async def _call_remote_handler(self, stream: _RpcStream, request: bytes, headers: Headers) -> AsyncGenerator[bytes]:
        self._outgoing[stream.id], kind = stream, ""
        try:
            await self._send_message(stream, "request", request, {**headers, NAME_HEADER: stream.name})
            while True:
                kind, data = await stream.inbox.get()
                match kind:
                    case "reply":
                        yield data
                    case "end":
                        return
                    case "lost":
                        raise UnavailableError(f"the {_get_service_name(stream.name)} service stopped answering")
                    case _:
                        raise ERRORS_BY_KIND.get(kind, LivesubError)(data.decode())
        finally:
            del self._outgoing[stream.id]
            if kind != "end":
                await self._send_message(stream, "cancel")

    def _select_server(self, servers: list[Lease], name: str, affinity: str, call_id: str) -> str:
        """Select the least loaded server. Calls with one `affinity` share one, unless it is busy and another idle.

        An `affinity` that is a server's holder selects that server.
        """

        def rank_server(server: Lease) -> tuple[int, ...]:
            call_count = self._calling_counts[name, server.holder]
            load = bool(call_count) if affinity else max(call_count, server.serves[name])
            rendezvous_hash = zlib.crc32(f"{affinity or call_id}{server.holder}".encode()) * 2654435761 % 2**32
            return server.holder != affinity, server.warming_up, load, rendezvous_hash

        return min(servers, key=rank_server).holder

    def _build_lease(self) -> Lease:
        serves = {name: self._handling_counts[name] for name in self._handlers}
        return Lease(self.leases.holder, serves, warming_up=self._is_warming_up())

    def _get_reply_counts(self) -> dict[str, int]:
        outgoing = {f"from {call_id}": stream.reply_count for call_id, stream in self._outgoing.items()}
        return outgoing | {f"for {call_id}": stream.reply_count for call_id, stream in self._incoming.items()}

    def _confirm_calls(self, lease: Lease) -> None:
        """Mark the calls that a peer's `lease` lists as alive."""
        now = time.monotonic()
        for outgoing in self._outgoing.values() if lease.given_up else ():
            if outgoing.peer == lease.holder:  # The server may have stopped before the request arrived.
                outgoing.abort_call()
        for key, reply_count in lease.calls.items():
            role, call_id = key.split()
            stream = (self._incoming if role == "from" else self._outgoing).get(call_id)
            if stream and (stream.handler_task or stream.reply_count == reply_count):
                stream.confirmed_at = now

    async def _send_replies(self, stream: _RpcStream, replies: AsyncGenerator[bytes]) -> None:
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    stream.reply_count += 1
                    await self._send_message(stream, "reply", reply)
            await self._send_message(stream, "end")
        except LivesubError as error:
            kind = next((kind for kind, error_type in ERRORS_BY_KIND.items() if type(error) is error_type), "failed")
            await self._send_message(stream, kind, str(error).encode())
        except asyncio.CancelledError:
            await self._send_message(stream, "lost")

    async def _send_message(
        self, stream: _RpcStream, kind: str, data: bytes = b"", headers: Headers | None = None
    ) -> None:
        headers = {**(headers or {}), KIND_HEADER: kind, CALL_HEADER: stream.id, COUNT_HEADER: str(stream.reply_count)}
        with contextlib.suppress(nats.errors.Error):  # The peer detects a lost message from the leases.
            await self._client.publish(_get_call_subject(stream.peer), data, headers=headers)

    async def _receive_message(self, message: Msg) -> None:
        headers = message.headers or {}
        kind, call_id = headers[KIND_HEADER], headers[CALL_HEADER]
        if kind == "request":
            incoming = self._incoming[call_id] = _RpcStream(call_id, headers[NAME_HEADER], call_id.partition(".")[0])
            replies = self._run_local_handler(incoming.name, message.data, headers)
            incoming.handler_task = self._tasks.start_task(self._send_replies(incoming, replies), isolated=True)
            incoming.handler_task.add_done_callback(lambda _: self._incoming.pop(call_id))
        elif kind == "cancel":
            if stream := self._incoming.get(call_id):
                stream.abort_call()
        elif stream := self._outgoing.get(call_id):
            stream.reply_count += kind == "reply"
            stream.confirmed_at = time.monotonic()
            is_in_sequence = stream.reply_count == int(headers[COUNT_HEADER])
            stream.inbox.put_nowait((kind if is_in_sequence else "lost", message.data))

    async def _monitor_leases(self) -> None:
        """Renew this process's lease, and abort the calls that their peer no longer confirms."""
        try:
            while True:
                await self.leases.renew_after_interval()
                for stream in [*self._outgoing.values(), *self._incoming.values()]:
                    if self.leases.is_expired(stream.confirmed_at) or not self._client.is_connected:
                        stream.abort_call()
        except Exception:
            for stream in self._outgoing.values():  # Nothing else would time them out.
                stream.abort_call()
            raise


@contextlib.contextmanager
def _count_active[K](counts: Counter[K], key: K) -> Iterator[None]:
    counts[key] += 1
    try:
        yield
    finally:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]


def _get_service_name(scoped_name: str) -> str:
    return scoped_name.split(".")[1]


def _get_call_subject(holder: str) -> str:
    return f"livesub_call.{holder}"
