"""The languages of a `Session`."""

from livesub.errors import NotFoundError
from livesub.text.languages import SOURCE, VERBATIM, parse_target_language
from livesub.v1.messages_pb2 import Session


def list_allowed_langs(session: Session) -> list[str]:
    return list(session.allowed_langs or [session.source_lang])


def list_logged_langs(session: Session) -> list[str]:
    """Return the languages that have a commit log."""
    return [*session.target_langs, *session.removed_langs, *[VERBATIM] * session.has_source_log]


def resolve_logged_lang(session: Session, name: str) -> str:
    """Return the entry of `list_logged_langs` that a subscriber means by `name`."""
    lang = VERBATIM if name.strip().lower() == VERBATIM else parse_target_language(name)
    if lang in list_logged_langs(session):
        return lang
    if session.has_source_log and (lang == SOURCE or [lang] == list_allowed_langs(session)):
        return VERBATIM
    raise NotFoundError(f"session {session.id} is not translated into {lang}")
