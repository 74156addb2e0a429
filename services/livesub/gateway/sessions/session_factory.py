"""Builds a validated `Session` from a request or a plan."""

import time
import uuid
from collections.abc import Iterable, MutableSequence

from livesub.bus import subjects
from livesub.bus.session_languages import list_allowed_langs
from livesub.config.plans import Plan
from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.text.blocklist import read_blocklist
from livesub.text.files import read_text_file
from livesub.text.glossary import read_glossary
from livesub.v1.messages_pb2 import Document, Session, Term

CHUNK_MS, LONG_CHUNK_MS = 850, 1500
MAX_LIST_BYTES = 8_000_000  # For a glossary or blocklist file.


def build_session(settings: Settings, requested: Session) -> Session:
    """Validate `requested`, and fill its empty fields from `settings`."""
    config = Settings.validate_values(
        {
            "from": list(requested.allowed_langs) or requested.source_lang or settings.source,
            "to": list(requested.target_langs) or settings.to,
            "policy": requested.policy or settings.policy,
            "latency": requested.latency or settings.latency,
            "chunk_ms": requested.chunk_ms or settings.chunk_ms,
        }
    )
    if not config.to:
        raise UsageError("no target language: name one, as in --to de")
    subjects.get_session_log(session_id := requested.id or uuid.uuid4().hex[:16])  # Validates the id.
    source_lang = config.source_langs[0]
    uses_long_chunks = config.latency == "high" and config.policy != "alignatt"
    session = Session(
        id=session_id,
        source_lang=source_lang,
        allowed_langs=config.source_langs,
        has_source_log=True,
        target_langs=config.to,
        policy=config.policy,
        latency=config.latency,
        chunk_ms=config.chunk_ms or (LONG_CHUNK_MS if uses_long_chunks else CHUNK_MS),
        created_unix_s=time.time(),
        live=requested.live,
        trace=requested.trace,
        timed_words=requested.timed_words,
        glossary=requested.glossary,
        blocklist=requested.blocklist,
    )
    if settings.glossary and not session.glossary:
        session.glossary.extend(parse_glossary(session, read_text_file(settings.glossary, MAX_LIST_BYTES)))
    if settings.blocklist and not session.blocklist:
        session.blocklist.extend(read_blocklist(read_text_file(settings.blocklist, MAX_LIST_BYTES)))
    return session


def build_session_from_plan(settings: Settings, plan: Plan) -> Session:
    fields = plan.model_dump(include={"id", "policy", "latency", "chunk_ms", "trace", "timed_words"})
    requested = Session(source_lang=plan.source, target_langs=plan.to, live=plan.live or plan.realtime, **fields)
    session = build_session(settings, requested)
    if plan.glossary:
        replace_entries(session.glossary, parse_glossary(session, plan.glossary))
    if plan.blocklist:
        replace_entries(session.blocklist, read_blocklist(plan.blocklist))
    return session


def build_plan_document(plan: Plan, declared_digests: dict[str, str] | None = None) -> Document:
    """The lists are omitted, as the `Session` has them."""
    stored_plan = plan.model_copy(update={"glossary": "", "blocklist": ""})
    return Document(json=stored_plan.model_dump_json(), declared=declared_digests)


def parse_glossary(session: Session, text: str) -> list[Term]:
    return read_glossary(text, list_allowed_langs(session)[0], session.target_langs)


def replace_entries[T](field: MutableSequence[T], entries: Iterable[T]) -> None:
    del field[:]
    field.extend(entries)
