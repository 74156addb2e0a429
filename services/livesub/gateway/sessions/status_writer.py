"""Writes the status record of a session that this process owns."""

import asyncio
import contextlib
import secrets
import time

from livesub.bus import lifecycle, subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.bus.status_store import FORMAT_VERSION, StatusRecord, decode_status
from livesub.errors import ConflictError, LivesubError
from livesub.gateway.sessions.failover import Ownership, OwnershipLostError
from livesub.v1.messages_pb2 import Document, Session


class StatusWriter:
    """After modifying `record`, set `changed` or await `store_record`."""

    def __init__(self, bus: Bus, session: Session, ownership: Ownership | None) -> None:
        self._bus, self._session, self._ownership = bus, session, ownership
        self._writer = FencedLog(bus, subjects.get_status_log(session.id))
        self.changed, self._lock = asyncio.Event(), asyncio.Lock()
        self.record = StatusRecord(
            format=FORMAT_VERSION,
            created_unix_s=session.created_unix_s,
            holder=bus.holder,
            langs=list(session.target_langs),
            checkpoint_key=secrets.token_hex(32),
        )

    async def create_record(self) -> None:
        await self._writer.compare_and_append(self._encode_if_owner)

    async def resume_record(self) -> None:
        """Continue from the previous owner's record, and fence that owner."""

        async def merge_record(previous: Document | None) -> Document:
            record = await decode_status(self._bus, self._session, previous or Document())
            record.holder, record.checkpoint_key = self._bus.holder, record.checkpoint_key or self.record.checkpoint_key
            record.trouble, record.worker_troubles, record.outputs = "", {}, {}
            self.record = record
            return await self._encode_if_owner(previous)

        await self._writer.compare_and_append(merge_record)

    async def store_event(self, event: lifecycle.Event, error: str = "") -> None:
        record = self.record
        previous = lifecycle.Phase(record.state, record.error)
        if (phase := lifecycle.apply_event(previous, event, error)) != previous:
            (record.state, record.error), record.updated_unix_s = phase, time.time()
        if record.state.is_terminal:
            record.trouble, record.worker_troubles = "", {}
        await self.store_record()

    async def store_record(self) -> None:
        async def encode_unless_deleted(previous: Document | None) -> Document | None:
            document = await self._encode_if_owner(previous)
            stored = StatusRecord.model_validate_json(previous.json) if previous else None
            return document if stored and stored.created_unix_s == self.record.created_unix_s else None

        async with self._lock:
            try:
                await self._writer.append_message(Document(json=self.record.model_dump_json()))
            except ConflictError:  # Another owner has written, or a cancelled write of this one was stored.
                await self._writer.compare_and_append(encode_unless_deleted)

    async def store_changes(self) -> None:
        """Store the record after each change, until cancelled."""
        while await self.changed.wait():
            self.changed.clear()
            with contextlib.suppress(LivesubError):
                await self.store_record()

    async def _encode_if_owner(self, _previous: Document | None) -> Document:
        if self._ownership and not await self._ownership.is_owner():
            raise OwnershipLostError
        return Document(json=self.record.model_dump_json())
