"""A session's status as the API shows it, which any gateway reads from the bus."""

import asyncio
import time
from typing import Literal

from pydantic import BaseModel, Field

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.lifecycle import State
from livesub.bus.session_store import load_session
from livesub.bus.status_store import StatusRecord, load_status
from livesub.config.plans import Plan
from livesub.errors import LivesubError
from livesub.v1.messages_pb2 import Document, Session

POLL_INTERVAL_S, CLOSE_TIMEOUT_S = 0.01, 2


class LanguageStatus(BaseModel):
    muted: bool
    seq: int = Field(description="The seq of the latest commit.")
    lag_ms: int = Field(description="The time from the end of that commit's speech until it was committed.")
    error: str


class OutputStatus(BaseModel):
    kind: str
    trouble: str


class Status(BaseModel):
    id: str
    state: Literal["running", "ended", "failed"]
    error: str
    source: str = Field(serialization_alias="from")
    audio_ms: int
    feed: str = Field(description="The feed's scheme and host.")
    trouble: str = Field(description="What currently prevents text: an error of the input or of a service.")
    glossary_entries: int
    blocklist_entries: int
    languages: dict[str, LanguageStatus]
    outputs: dict[str, OutputStatus]
    watch_token: str = Field(default="", description="Grants read access to this session's text only.")


def format_error(error: Exception) -> str:
    """Format `error` for clients. The message of an unexpected one is omitted, as it may contain speech or a URL."""
    return str(error) if isinstance(error, LivesubError) else f"failed with {type(error).__name__}"


def decode_plan(document: Document) -> Plan:
    """Ignore the fields that a later release has added."""
    return Plan.model_validate_json(document.json or "{}", extra="ignore")


async def wait_for_terminal_state(bus: Bus, session: Session, timeout_s: float) -> StatusRecord:
    """Return the record once the session has ended or failed, or after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (record := await load_status(bus, session)).state.is_terminal and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(POLL_INTERVAL_S)
    return record


async def get_status(bus: Bus, session_id: str) -> Status:
    session = await load_session(bus, session_id)
    plan = decode_plan(await bus.get_last_message(subjects.get_plan_log(session_id)))
    latest_commits = {
        lang: await bus.get_last_message(subjects.get_commit_log(session_id, lang)) for lang in session.target_langs
    }
    transcript = await bus.get_last_message(subjects.get_transcript_log(session_id))
    record = await load_status(bus, session)
    troubles = [record.trouble, *record.worker_troubles.values()]
    if not record.state.is_terminal:
        if record.holder and not bus.is_holder_alive(record.holder):
            troubles = ["the session's gateway has stopped"]
        elif all(commit.last for commit in latest_commits.values()):
            # A client that has received the last commit expects the state that the owner is about to store.
            record = await wait_for_terminal_state(bus, session, CLOSE_TIMEOUT_S)
    return Status(
        id=session_id,
        state="failed" if record.state == State.FAILED else "ended" if record.state.is_terminal else "running",
        error=record.error * record.state.is_terminal,
        source=record.source_lang or session.source_lang,
        audio_ms=max(transcript.audio_ms, record.audio_ms, *(commit.audio_ms for commit in latest_commits.values())),
        feed=record.feed,
        trouble="; ".join(dict.fromkeys(filter(None, troubles))),
        glossary_entries=len(session.glossary),
        blocklist_entries=len(session.blocklist),
        languages={
            lang: LanguageStatus(
                muted=lang in session.muted_langs,
                seq=commit.seq,
                lag_ms=max(0, commit.audio_ms - commit.end_ms) + commit.work_ms if commit.end_ms else 0,
                error=commit.error,
            )
            for lang, commit in latest_commits.items()
        },
        outputs={
            name: OutputStatus(kind=output.kind, trouble=record.outputs.get(name, ""))
            for name, output in plan.outputs.items()
        },
    )
