"""Liveness detection. Each process periodically publishes a lease that lists its handlers and its open calls."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import TypeAdapter

SUBJECT = "livesub_call.leases"
RENEW_INTERVAL_S, LEASE_TTL_S = 0.5, 2.0


@dataclass
class Lease:
    """Sent as JSON, so the field names are part of the wire format. Unknown fields are ignored."""

    holder: str
    serves: dict[str, int] = field(default_factory=dict)  # Running handlers, by name.
    calls: dict[str, int] = field(default_factory=dict)  # Reply counts, by role and call id.
    warming_up: bool = False
    given_up: bool = False


_LEASE_ADAPTER = TypeAdapter(Lease)


class LeaseTable:
    """Publishes the lease from `build_lease` and `get_reply_counts`, and passes each received lease to `on_lease`."""

    def __init__(
        self,
        client: Client,
        build_lease: Callable[[], Lease],
        get_reply_counts: Callable[[], dict[str, int]],
        on_lease: Callable[[Lease], None],
    ) -> None:
        self._client, self._on_lease = client, on_lease
        self._build_lease, self._get_reply_counts = build_lease, get_reply_counts
        self.holder = uuid.uuid4().hex[:16]
        self._peers: dict[str, tuple[Lease, float]] = {}  # The latest lease and its arrival time, by holder.
        self._receiving_since = self._renewed_at = time.monotonic()

    async def start_listening(self) -> None:
        await self._client.subscribe(SUBJECT, cb=self._receive_lease)
        await self.publish_lease()

    async def publish_lease(self, lease: Lease | None = None) -> None:
        if self._client.is_connected:  # A lease buffered until reconnection would be stale.
            lease = lease or replace(self._build_lease(), calls=self._get_reply_counts())
            with contextlib.suppress(nats.errors.Error):
                await self._client.publish(SUBJECT, json.dumps(vars(lease)).encode())

    async def renew_after_interval(self) -> None:
        await asyncio.sleep(RENEW_INTERVAL_S)
        self._detect_local_outage()
        self._renewed_at = time.monotonic()
        self._peers = {holder: peer for holder, peer in self._peers.items() if not self.is_expired(peer[1])}
        await self.publish_lease()

    def list_leases(self) -> list[Lease]:
        """Return the valid leases, including this process's."""
        peers = (lease for holder, (lease, _) in self._peers.items() if self.is_holder_alive(holder))
        return [self._build_lease(), *peers]

    def is_holder_alive(self, holder: str) -> bool:
        if holder not in self._peers:  # An unknown holder is presumed alive until its lease has had time to arrive.
            return holder == self.holder or not self.is_expired(0)
        lease, received_at = self._peers[holder]
        return not lease.given_up and not self.is_expired(received_at)

    def is_expired(self, received_at: float) -> bool:
        """Return whether `LEASE_TTL_S` has passed since both `received_at` and the last local outage."""
        self._detect_local_outage()
        return time.monotonic() - max(received_at, self._receiving_since) > LEASE_TTL_S

    def _detect_local_outage(self) -> None:
        """A process that is disconnected or suspended cannot receive leases, so that time must not expire them."""
        if not self._client.is_connected or time.monotonic() - self._renewed_at > 3 * RENEW_INTERVAL_S:
            self._receiving_since = time.monotonic()

    async def _receive_lease(self, message: Msg) -> None:
        lease = _LEASE_ADAPTER.validate_json(message.data)
        self._on_lease(lease)
        if lease.holder != self.holder:
            is_new = lease.holder not in self._peers
            self._peers[lease.holder] = lease, time.monotonic()
            if is_new:
                await self.publish_lease()
