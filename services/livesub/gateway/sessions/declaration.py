"""Compares a session that the settings declare with its stored spec. No I/O.

Only values that have changed since the last declaration are applied, so an operator's changes through the API stay.
"""

import hashlib
import json

from google.protobuf.json_format import MessageToDict

from livesub.config.plans import Plan
from livesub.gateway.sessions.session_factory import build_plan_document, replace_entries
from livesub.gateway.sessions.status import decode_plan
from livesub.v1.messages_pb2 import Document, Session

_SESSION_FIELDS = ("allowed_langs", "policy", "latency", "chunk_ms", "trace", "glossary", "blocklist")


class Declaration:
    def __init__(self, plan: Plan, session: Session) -> None:
        self.plan, self.session = plan, session
        fields = MessageToDict(session, True, preserving_proto_field_name=True)
        values = {name: fields[name] for name in _SESSION_FIELDS} | plan.model_dump(include={"feed", "realtime"})
        values |= {f"to.{lang}": True for lang in session.target_langs}
        values |= {f"outputs.{name}": output.model_dump(exclude_defaults=True) for name, output in plan.outputs.items()}
        self._digests = {key: _compute_digest(value) for key, value in values.items() if value}
        self.document = build_plan_document(plan, self._digests)

    def differs_from(self, document: Document) -> bool:
        return self._digests != dict(document.declared)

    def can_continue(self, stored: Session, document: Document) -> bool:
        """A recording is resumed by its position, which another feed or chunk size would invalidate."""
        old_plan = decode_plan(document)
        if stored.live and not old_plan.realtime and not self.plan.realtime:
            return True
        old_input = old_plan.feed, old_plan.realtime, stored.chunk_ms
        return old_input == (self.plan.feed, self.plan.realtime, self.session.chunk_ms)

    def edit_session(self, stored: Session, document: Document) -> None:
        for key in self._list_changed_keys(document):
            if key.startswith("to."):
                lang, targets, removed = key.removeprefix("to."), stored.target_langs, stored.removed_langs
                source, destination = (removed, targets) if key in self._digests else (targets, removed)
                replace_entries(source, [other for other in source if other != lang])
                replace_entries(destination, list(dict.fromkeys([*destination, lang])))
            elif key in ("allowed_langs", "glossary", "blocklist"):
                replace_entries(getattr(stored, key), getattr(self.session, key))
            elif key in _SESSION_FIELDS:
                setattr(stored, key, getattr(self.session, key))
        if stored.source_lang not in stored.allowed_langs:
            stored.source_lang = self.session.source_lang
        if not stored.target_langs:  # The operator had removed those that the settings still name.
            stored.target_langs.extend(self.session.target_langs)
            replace_entries(stored.removed_langs, sorted({*stored.removed_langs} - {*stored.target_langs}))

    def edit_document(self, document: Document) -> Document:
        changed_keys = self._list_changed_keys(document)
        outputs = {
            name: output
            for name, output in decode_plan(document).outputs.items()
            if f"outputs.{name}" not in changed_keys
        }
        outputs |= {name: output for name, output in self.plan.outputs.items() if f"outputs.{name}" in changed_keys}
        return build_plan_document(self.plan.model_copy(update={"outputs": outputs}), self._digests)

    def _list_changed_keys(self, document: Document) -> list[str]:
        keys = dict.fromkeys([*self._digests, *document.declared])
        return [key for key in keys if self._digests.get(key) != document.declared.get(key)]


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
