"""An on-disk cache of drafts, so that a sweep computes each only once."""

import hashlib
import itertools
import logging
import sqlite3
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from livesub.messages import attention_slices
from livesub.mt_engine.service import DraftGenerator
from livesub.v1.messages_pb2 import Draft, DraftRequest

log = logging.getLogger(__name__)


def add_draft_cache(generator: DraftGenerator, path: Path, backend: str) -> DraftGenerator:
    entry = getattr(generator, "entry", None)
    if entry and (entry.keep_target_cache or entry.uses_context):
        log.info("the drafts of %s depend on the earlier ones, so they are not cached", generator.name)
        return generator
    return CachedDraftGenerator(generator, path, backend)


class CachedDraftGenerator:
    """A cached draft serves any request whose accepted text is its prefix, because decoding is greedy."""

    def __init__(self, generator: DraftGenerator, path: Path, backend: str) -> None:
        self._generator, self.name, self.heads = generator, generator.name, generator.heads
        self._model_identity = generator.name, repr(generator.heads), backend
        self._database = sqlite3.connect(path, timeout=60, isolation_level=None)
        self._database.executescript(
            "pragma journal_mode = wal; pragma synchronous = off;"
            "create table if not exists drafts (key, accepted, draft, primary key (key, accepted))"
        )

    async def generate_drafts(self, request: DraftRequest) -> AsyncGenerator[Draft]:
        identity = (
            self._model_identity,
            request.pair.source_lang,
            request.pair.target_lang,
            list(request.source),
            request.repetition_penalty,
            *sorted(request.terms.items()),
        )
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        rows = self._database.execute("select accepted, draft from drafts where key = ?", [key]).fetchall()
        candidates = [
            suffix
            for accepted, draft in rows
            if (suffix := _extract_suffix(Draft.FromString(draft), accepted, request))
        ]
        if cached := max(candidates, key=lambda draft: (bool(draft.end), len(draft.tokens)), default=None):
            if cached.end or not request.whole:
                yield cached
            if cached.end:
                return
            request.hint[:] = [token.id for token in cached.tokens]
        async with aclosing(self._generator.generate_drafts(request)) as drafts:
            async for draft in drafts:
                if draft.end or not cached or len(draft.tokens) > len(cached.tokens):
                    row = key, request.accepted, draft.SerializeToString()
                    self._database.execute("replace into drafts values (?, ?, ?)", row)
                    yield draft


def _extract_suffix(draft: Draft, accepted: str, request: DraftRequest) -> Draft | None:
    """Return the part of `draft` after `request.accepted`, truncated to `request.max_tokens`, if any."""
    prefixes = [
        text.lstrip() for text in itertools.accumulate((token.text for token in draft.tokens), initial=accepted)
    ]
    if request.accepted not in prefixes:
        return None
    start_index, max_tokens = prefixes.index(request.accepted), request.max_tokens
    rows = attention_slices.unpack_attention(draft.attention)[start_index:]
    del draft.tokens[:start_index]
    if max_tokens and len(draft.tokens) >= max_tokens:
        del draft.tokens[max_tokens:]
        rows, draft.end = rows[:max_tokens], Draft.TOKEN_LIMIT
    elif draft.end == Draft.TOKEN_LIMIT:
        draft.end = Draft.GROWING
    draft.attention.CopyFrom(attention_slices.pack_attention(list(rows)))
    return draft if draft.tokens or draft.end else None
