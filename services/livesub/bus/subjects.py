"""The subjects and call names on the bus, and the retention of each kind of log."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.message import Message

from livesub.bus.base import Log
from livesub.errors import UsageError
from livesub.text.languages import VERBATIM
from livesub.v1.messages_pb2 import Anchor, AudioChunk, Commit, Document, Owner, Session, TimedWords, Transcript

ASR, ALIGNER, MT_ENGINE, POLICY = "asr", "aligner", "mt-engine", "policy"
POLICY_END = "policy-end"


MIB, HOUR = 2**20, 3600
MAX_STORED_COMMITS = 2_000_000  # Per language: about three weeks of speech without a pause.


@dataclass(frozen=True)
class Retention:
    subjects: str
    max_age_s: int  # On NATS. 0 retains a log until it is deleted, whatever the total size.
    max_total_bytes: int  # For the logs of all sessions: in memory, and on NATS if they have a `max_age_s`.
    max_memory_log_bytes: int  # For each log: in memory, and in SQLite if it has a `max_age_s`.
    max_count: int = MAX_STORED_COMMITS  # For each log.


# In deletion order: the session record is last.
RETENTION = {
    "commit": Retention("livesub.*.commit.*", 0, 256 * MIB, 32 * MIB),
    VERBATIM: Retention("livesub.*.verbatim", 0, 256 * MIB, 32 * MIB),
    "audio": Retention("livesub.*.audio", HOUR // 6, 512 * MIB, 8 * MIB),
    "words": Retention("livesub.*.words", 24 * HOUR, 256 * MIB, 8 * MIB),
    "transcript": Retention("livesub.*.transcript", 24 * HOUR, 256 * MIB, 8 * MIB),
    "clock": Retention("livesub.*.clock", 0, 16 * MIB, MIB, max_count=50_000),
    "plan": Retention("livesub.*.plan", 0, 16 * MIB, MIB, max_count=1),
    "report": Retention("livesub.*.report", 0, 16 * MIB, MIB, max_count=1),
    "owner": Retention("livesub.*.owner", 0, 16 * MIB, MIB, max_count=1),
    "session": Retention("livesub.*.session", 0, 256 * MIB, MIB, max_count=1),
}


def get_log_kind(subject: str) -> str:
    return subject.split(".")[2]


def get_session_id(subject: str) -> str:
    return subject.split(".")[1]


def _define_log[M: Message](kind: str, message_type: type[M]) -> Callable[[str], Log[M]]:
    """Return a function from a session id to that session's log of `kind`."""
    return lambda session_id: Log(_format_subject(session_id, kind), message_type)


get_session_log = _define_log("session", Session)
get_plan_log = _define_log("plan", Document)
get_status_log = _define_log("report", Document)
get_owner_log = _define_log("owner", Owner)
get_clock_log = _define_log("clock", Anchor)
get_audio_log = _define_log("audio", AudioChunk)
get_words_log = _define_log("words", TimedWords)
get_transcript_log = _define_log("transcript", Transcript)


def get_commit_log(session_id: str, lang: str) -> Log[Commit]:
    """The verbatim transcript contains muted speech, so it is not on the public subjects."""
    return Log(_format_subject(session_id, *([VERBATIM] if lang == VERBATIM else ["commit", lang])), Commit)


def format_draft_call_name(model: str, source_lang: str, target_lang: str) -> str:
    return f"{MT_ENGINE}.{source_lang}.{target_lang}.{re.sub(r'[^A-Za-z0-9]', '_', model)}"


def parse_language_pair(call_name: str) -> tuple[str, str] | None:
    """Return the languages in a name from `format_draft_call_name`, or None for any other name."""
    parts = call_name.split(".")
    return (parts[1], parts[2]) if parts[0] == MT_ENGINE and len(parts) == 4 else None


def _format_subject(*tokens: str) -> str:
    for token in tokens:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", token):
            raise UsageError(f"{token[:80]!r} is not a valid name: use 1 to 64 letters, digits, '-' or '_'")
    return ".".join(("livesub", *tokens))
