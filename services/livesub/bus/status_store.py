"""A session's status record, which only its owner writes."""

import time

from pydantic import BaseModel

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.lifecycle import State
from livesub.v1.messages_pb2 import Document, Session

FORMAT_VERSION = 2
_MAX_SILENT_S = 24 * subjects.HOUR


class StatusRecord(BaseModel):
    """Stored as JSON, so the field names are fixed. Unknown fields are ignored."""

    format: int = 1
    state: State = State.STARTING
    error: str = ""
    created_unix_s: float = 0  # The session's, which distinguishes it from another with the same id.
    updated_unix_s: float = 0  # When `state` last changed.
    holder: str = ""  # The owner's lease.
    source_lang: str = ""  # As last detected.
    langs: list[str] | None = None  # The targets whose workers have started. None: all.
    audio_ms: int = 0  # The length of the input, once it has ended.
    checkpoint_key: str = ""  # Hexadecimal.
    feed: str = ""
    trouble: str = ""  # The input's current error.
    worker_troubles: dict[str, str] = {}  # By worker.
    outputs: dict[str, str] = {}  # Each output's current error.
    unsent: dict[str, int] = {}  # For each output, the seq of the first commit that a new owner must send.


async def load_status(bus: Bus, session: Session) -> StatusRecord:
    return await decode_status(bus, session, await bus.get_last_message(subjects.get_status_log(session.id)))


async def decode_status(bus: Bus, session: Session, document: Document) -> StatusRecord:
    record = StatusRecord.model_validate_json(document.json or "{}")
    if record.format == 1:
        await _migrate_format_1(bus, session, record, is_stored=bool(document.json))
    return record


async def _migrate_format_1(bus: Bus, session: Session, record: StatusRecord, is_stored: bool) -> None:
    """Format 1 has no state, so derive it from the logs. Only sessions of a gateway have such a record at all."""
    commits = [await bus.get_last_message(subjects.get_commit_log(session.id, lang)) for lang in session.target_langs]
    is_old = 0 < session.created_unix_s < time.time() - _MAX_SILENT_S
    has_expired = (is_stored or is_old) and not any(commit.seq for commit in commits)
    has_owner = await bus.get_last_entry(subjects.get_owner_log(session.id))
    record.format, record.state, record.created_unix_s = FORMAT_VERSION, State.RUNNING, session.created_unix_s
    record.audio_ms = max((commit.audio_ms for commit in commits), default=0)
    duration_ms = max([record.audio_ms, *(commit.wall_ms for commit in commits)])
    record.updated_unix_s = session.created_unix_s + duration_ms / 1000
    if record.error or all(commit.last for commit in commits) or (has_expired and not has_owner):
        record.error = record.error or next((commit.error for commit in commits if commit.error), "")
        record.state = State.FAILED if record.error else State.ENDED
