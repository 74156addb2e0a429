"""What happens to a session after its end: expiry, or a new id if a declared session needs the old one."""

import asyncio
import contextlib
import logging
import math
import time
from datetime import UTC, datetime
from typing import Any

from livesub.bus import subjects
from livesub.bus.base import Bus, Log
from livesub.bus.session_languages import list_logged_langs
from livesub.bus.session_store import load_session
from livesub.bus.status_store import load_status
from livesub.config.settings import Settings
from livesub.errors import LivesubError
from livesub.v1.messages_pb2 import Document, Session

log = logging.getLogger(__name__)

CHECK_INTERVAL_S = 600


async def expire_sessions(bus: Bus, settings: Settings) -> None:
    """Periodically delete the sessions that ended over `retention_days` ago. Run until cancelled."""
    while True:
        retention_s = bus.operator_retention_s
        if retention_s is None or "retention_days" in settings.model_fields_set:
            retention_s = settings.retention_days * 24 * subjects.HOUR
        with contextlib.suppress(LivesubError):
            for session_id in await bus.list_session_ids("session") if retention_s else ():
                await _delete_if_expired(bus, session_id, time.time() - retention_s)
                await asyncio.sleep(0)
        await asyncio.sleep(min(CHECK_INTERVAL_S, retention_s or math.inf))


async def _delete_if_expired(bus: Bus, session_id: str, max_unix_s: float) -> None:
    with contextlib.suppress(LivesubError):
        record = await load_status(bus, await load_session(bus, session_id))
        # A killed `livesub translate` leaves a session that never ends.
        is_over = record.state.is_terminal or (record.holder and not bus.is_holder_alive(record.holder))
        has_owner = await bus.get_last_entry(subjects.get_owner_log(session_id))
        if is_over and not has_owner and record.updated_unix_s < max_unix_s:
            await bus.delete_session(session_id)


async def rename_ended_session(bus: Bus, session: Session) -> None:
    """Move its text to an id that ends in its start time. After an interruption, it can be called again."""
    old_id, suffix = session.id, datetime.fromtimestamp(session.created_unix_s, UTC).strftime("-%Y%m%dT%H%M%S-%f")[:-3]
    new_id = old_id[: 64 - len(suffix)] + suffix
    await bus.delete_session(new_id)
    for lang in list_logged_langs(session):
        await _copy_log(bus, subjects.get_commit_log(old_id, lang), subjects.get_commit_log(new_id, lang))
    record = await load_status(bus, session)
    await bus.append_message(subjects.get_status_log(new_id), Document(json=record.model_dump_json()))
    (renamed := Session()).CopyFrom(session)
    renamed.id = new_id
    await bus.append_message(subjects.get_session_log(new_id), renamed)
    await bus.delete_session(old_id)
    log.info("session %s starts again; its earlier text is in session %s", old_id, new_id)


async def _copy_log(bus: Bus, source: Log[Any], target: Log[Any]) -> None:
    if last := await bus.get_last_entry(source):
        async with contextlib.aclosing(bus.read_log(source)) as batches:
            async for batch in batches:
                for entry in batch:
                    await bus.append_message(target, entry.message)
                if batch[-1].position >= last.position:
                    return
