"""Creates, upgrades and monitors the JetStream streams.

A position is a stream's sequence number plus its offset, which is the time of its creation. Positions thus keep
increasing if NATS loses its store. Each process then writes its latest entries again, with their old positions in a
header, so that readers, checkpoints and fenced writers can continue.
"""

import asyncio
import logging
import re
import time

from nats.aio.client import Client
from nats.js.api import Header, StreamConfig
from nats.js.errors import APIError, BadRequestError, NotFoundError

from livesub.bus.base import Entry
from livesub.bus.nats.recent_writes import RecentWrites
from livesub.bus.subjects import HOUR, RETENTION, get_log_kind
from livesub.runtime.tasks import run_concurrently
from livesub.runtime.tracing import Headers

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Streams of format 1 have no description, and offset 0.
REQUEST_TIMEOUT_S = 10
RESTORE_WAIT_S = 2.5  # For the other processes to notice a new stream, and restore their entries.
POSITION_HEADER = "Livesub-Position"
WRONG_LAST_SEQUENCE_CODES, STREAM_NOT_FOUND_CODE = (10071, 10164), 10059
_FORMAT_1_MAX_AGE_S = 168 * HOUR
_NAME_IN_USE_CODE = 10058
_DESCRIPTION = re.compile(r"livesub format \d+, offset (\d+)")


def get_stream_name(kind: str) -> str:
    return f"LIVESUB_{kind.upper()}"


class StreamTable:
    def __init__(self, client: Client, replicas: int) -> None:
        self._client, self._replicas = client, replicas
        self.offsets: dict[str, int] = {}  # By kind of log.
        self.generation = 0  # How often a stream was found to be new.
        self.operator_retention_s: float | None = None
        self._verified_reconnect_count = -1
        self._lock = asyncio.Lock()
        self.recent_writes, self._must_restore = RecentWrites(), False

    @property
    def is_verified(self) -> bool:
        """Whether `offsets` was read during the current connection."""
        return self._client.is_connected and self._client.stats["reconnects"] == self._verified_reconnect_count

    def invalidate_offsets(self) -> None:
        self._verified_reconnect_count = -1

    async def verify_streams(self, timeout_s: float = REQUEST_TIMEOUT_S) -> None:
        """Unless `is_verified`, create any missing stream and read the offsets."""
        async with self._lock:
            if not self.is_verified:
                reconnect_count = self._client.stats["reconnects"]
                offsets = {kind: await self.fetch_offset(kind, timeout_s) for kind in RETENTION}
                if self.offsets and offsets != self.offsets:
                    log.error("NATS has lost its streams: running sessions continue, but earlier text is gone")
                    self._must_restore = True
                self.offsets = offsets
                if self._must_restore:
                    await run_concurrently(*(self._restore_log(*item) for item in self.recent_writes.list_logs()))
                    await asyncio.sleep(RESTORE_WAIT_S)
                    self._must_restore, self.generation = False, self.generation + 1
                self._verified_reconnect_count = reconnect_count

    def build_entry(self, kind: str, data: bytes, sequence: int, headers: Headers) -> Entry[bytes]:
        return Entry(data, int(headers.get(POSITION_HEADER) or sequence + self.offsets[kind]), headers)

    async def fetch_last_entry(self, subject: str, timeout_s: float) -> tuple[Entry[bytes] | None, int]:
        """Also return its sequence number, or 0."""
        jetstream, kind = self._client.jetstream(timeout=timeout_s), get_log_kind(subject)
        try:
            message = await jetstream.get_last_msg(get_stream_name(kind), subject)
        except NotFoundError as error:
            if error.err_code == STREAM_NOT_FOUND_CODE:
                raise
            return None, 0
        return self.build_entry(kind, message.data or b"", message.seq or 0, message.headers or {}), message.seq or 0

    async def _restore_log(self, subject: str, entries: list[Entry[bytes]]) -> None:
        """An earlier writer of the log may be restoring its own entries concurrently."""
        for entry in entries:
            while True:
                last, sequence = await self.fetch_last_entry(subject, REQUEST_TIMEOUT_S)
                if last and last.position >= entry.position:
                    break
                headers = {
                    **entry.headers,
                    POSITION_HEADER: str(entry.position),
                    Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(sequence),
                }
                try:
                    await self._client.jetstream().publish(subject, entry.message, headers=headers)
                    break
                except APIError as error:
                    if error.err_code not in WRONG_LAST_SEQUENCE_CODES:
                        raise

    async def fetch_offset(self, kind: str, timeout_s: float) -> int:
        """Create or upgrade the stream first, if needed. Limits that an operator has set are kept."""
        jetstream, retention = self._client.jetstream(timeout=timeout_s), RETENTION[kind]
        limits = {
            "max_age": retention.max_age_s,
            "max_bytes": retention.max_total_bytes if retention.max_age_s else -1,
            "max_msgs_per_subject": -1 if retention.max_age_s else retention.max_count,
        }
        try:
            config = (await jetstream.stream_info(get_stream_name(kind))).config
        except NotFoundError:
            description = _format_description(time.time_ns() // 1000)
            config = StreamConfig(get_stream_name(kind), description, [retention.subjects], num_replicas=self._replicas)
            try:
                config = (await jetstream.add_stream(config.evolve(**limits))).config
            except BadRequestError as error:
                if error.err_code != _NAME_IN_USE_CODE:
                    raise
                return await self.fetch_offset(kind, timeout_s)  # Another process has just created it.
        has_format_1_limits = (config.max_age, config.max_bytes) == (_FORMAT_1_MAX_AGE_S, retention.max_total_bytes)
        # A record that expired would make its running session disappear.
        is_expiring_record = retention.max_count == 1 and config.max_age
        if not config.description and (has_format_1_limits or is_expiring_record):
            config = config.evolve(description=_format_description(0), **limits)
            await jetstream.update_stream(config)
        match = _DESCRIPTION.search(config.description or "")
        if kind == "commit":
            self.operator_retention_s = None if match and not config.max_age else config.max_age or 0
        return int(match[1]) if match else 0


def _format_description(offset: int) -> str:
    return f"livesub format {FORMAT_VERSION}, offset {offset}: do not edit"
