"""Writes one language's commits, applying mute and the blocklist. Each commit has a checkpoint for failover."""

import asyncio
import re
import time
from collections.abc import Sequence

from livesub.bus import subjects
from livesub.bus.base import Bus
from livesub.bus.fenced_log import FencedLog
from livesub.policy.checkpoint_sealing import seal_checkpoint, unseal_checkpoint
from livesub.runtime import metrics
from livesub.text.blocklist import Blocklist
from livesub.text.compiled_lists import compile_lists
from livesub.text.glossary import Glossary
from livesub.text.languages import SOURCE, VERBATIM, uses_spaces
from livesub.v1.messages_pb2 import Commit, Gap, LogEnd, Session, Transcript, Word


class CommitLog:
    """`stage_text` and `stage_gap` build a commit, and `flush_commit` appends it."""

    def __init__(self, bus: Bus, session: Session, lang: str, checkpoint_key: bytes) -> None:
        self._checkpoint_key, self._has_blocklist = checkpoint_key, bool(session.blocklist)
        self._bus, self._log, self._lang = bus, FencedLog(bus, subjects.get_commit_log(session.id, lang)), lang
        self._append_lock = asyncio.Lock()
        self.seq = 0
        self._staged: Commit | None = None
        self.source_lang = ""  # Of the sentence being processed.
        self._covered_ms = 0  # The end of the speech translated so far.
        self._separator = ""  # Precedes the next text.
        self._buffered_text = ""  # A possible prefix of a blocked phrase.
        self._is_publishing: bool | None = None  # Whether the open sentence is published. None: no sentence is open.
        self._is_muted, self._unmuted_ms, self._clear_count = (
            False,
            session.unmuted_ms.get(lang, 0),
            session.clears.get(lang, 0),
        )
        self.blocklist, self.glossary = Blocklist([]), Glossary([])
        self.is_language_removed = False
        self.is_verbatim = lang == VERBATIM
        self.follows_source = lang in (SOURCE, VERBATIM)  # Whether its language is whichever is spoken.
        self.transcript = Transcript()  # The one being processed.
        self.checkpoint = Commit.Checkpoint(transcript_seq=1)

    @property
    def _space(self) -> str:
        return " " * uses_spaces(self.source_lang if self.follows_source else self._lang)

    async def restore_checkpoint(self) -> bool:
        """Restore the state from the last commit, if any. Return False if the log has ended."""
        if not (entry := await self._bus.get_last_entry(self._log.log)):
            return True
        self._log.position = entry.position
        self.seq, self.transcript.audio_ms = entry.message.seq, entry.message.audio_ms
        self.checkpoint = saved = entry.message.checkpoint
        unseal_checkpoint(saved, self._checkpoint_key)
        self._covered_ms, self._separator, self._buffered_text = saved.covered_ms, saved.separator, saved.held
        self._is_publishing = saved.airing if saved.HasField("airing") else None
        self._is_muted, self._clear_count, self.source_lang = saved.muted, saved.clears, saved.source_lang
        return not entry.message.last

    def reset_checkpoint(self, checkpoint: Commit.Checkpoint) -> None:
        self.checkpoint, self._is_publishing = checkpoint, None

    async def fence_previous_writer(self) -> None:
        """Append an empty commit, so that the previous writer's next append conflicts."""
        await self._append_commit(Commit())

    async def apply_session_update(self, session: Session) -> None:
        self.is_language_removed = self._lang in session.removed_langs
        self._unmuted_ms = session.unmuted_ms.get(self._lang, 0)
        is_muted = self.is_language_removed or self._lang in session.muted_langs
        clear_count = session.clears.get(self._lang, 0)
        must_clear = clear_count != self._clear_count or (is_muted and not self._is_muted and self.seq)
        self._is_muted, self._clear_count = is_muted, clear_count
        if self._is_publishing and not self._is_unmuted_at(self._covered_ms):
            self._is_publishing, self._buffered_text, self._separator = False, "", self._space
            await self._append_commit(Commit(clear=True, final=True))
        elif must_clear:
            await self._append_commit(Commit(clear=True))
        self._has_blocklist = bool(session.blocklist)
        self.glossary, self.blocklist = await compile_lists(session)

    def stage_text(self, text: str, start_ms: int, end_ms: int, final: bool = False) -> None:
        """Stage `text` for the part of the time span that no earlier commit covers."""
        # No part of a sentence that began while muted is published.
        is_publishing = self._is_unmuted_at(start_ms) if self._is_publishing is None else self._is_publishing
        self._is_publishing = None if final else is_publishing
        if not is_publishing:
            return
        text = self._buffered_text + (text and self._separator + text)
        length = self.blocklist.get_committable_length(text, final)
        text, self._buffered_text = self.blocklist.mask_text(text)[:length], text[length:]
        self._separator = self._space if final else ""
        start_ms = max(start_ms, self._covered_ms)
        if text or final:
            self._covered_ms = max(start_ms, end_ms)
            self._staged = Commit(text=text, start_ms=start_ms, end_ms=self._covered_ms, final=final)
            if self.follows_source:
                self._staged.source_lang = self.source_lang

    def stage_abort(self) -> None:
        """End a sentence that was cut off. The words that may have begun a blocked phrase are masked."""
        self._buffered_text = re.sub(r"\S", "*", self._buffered_text)
        self.stage_text("", 0, 0, final=True)

    def stage_word_times(self, words: Sequence[Word]) -> None:
        """In the source transcript, add a sentence's `words` to its staged final commit."""
        if self._staged and self.follows_source:
            for word, text in zip(words, self.blocklist.mask_words([word.text for word in words]), strict=True):
                self._staged.words.add(text=text, start_ms=word.start_ms, end_ms=word.end_ms)

    def stage_gap(self, gap: Gap) -> None:
        reason = gap.reason or "overload"
        metrics.GAPS.labels(self._lang, reason).inc()
        metrics.GAP_SECONDS.labels(self._lang, reason).inc(max(0, gap.end_ms - gap.start_ms) / 1000)
        self._staged = commit = self._staged or Commit()  # A commit already staged ends the aborted sentence.
        commit.gap, commit.start_ms, commit.end_ms = True, gap.start_ms, gap.end_ms
        commit.gap_reason, commit.source_lang = reason, gap.lang

    async def flush_commit(self, checkpoint: Commit.Checkpoint) -> None:
        staged, self._staged, self.checkpoint = self._staged, None, checkpoint
        if staged is not None:
            await self._append_commit(staged)

    async def end_log(self, error: str) -> None:
        await self._append_commit(Commit(last=True, error=error))

    def _is_unmuted_at(self, time_ms: int) -> bool:
        return not self._is_muted and time_ms >= self._unmuted_ms

    async def _append_commit(self, commit: Commit) -> None:
        saved = commit.checkpoint
        saved.CopyFrom(self.checkpoint)
        saved.covered_ms, saved.separator, saved.held = self._covered_ms, self._separator, self._buffered_text
        saved.muted, saved.clears, saved.source_lang = self._is_muted, self._clear_count, self.source_lang
        saved.ClearField("airing")
        if self._is_publishing is not None:
            saved.airing = self._is_publishing
        if self._has_blocklist or self._unmuted_ms or self._is_muted:
            seal_checkpoint(saved, self._checkpoint_key)
        async with self._append_lock:
            commit.lang = SOURCE if self.is_verbatim else self._lang
            commit.seq, commit.audio_ms = self.seq + 1, self.transcript.audio_ms
            if self.transcript.origin_unix_s:
                commit.wall_ms = max(0, round((time.time() - self.transcript.origin_unix_s) * 1000))
                commit.work_ms = max(0, round((time.time() - self.transcript.sent_unix_s) * 1000))
            await self._log.append_message(commit)
            self.seq += 1


async def end_abandoned_log(bus: Bus, request: LogEnd) -> None:
    """Append the last commit to a log that no worker will end."""

    async def build_last_commit(latest: Commit | None) -> Commit | None:
        latest, lang = latest or Commit(), SOURCE if request.lang == VERBATIM else request.lang
        return None if latest.last else Commit(lang=lang, seq=latest.seq + 1, last=True, error=request.error)

    await FencedLog(bus, subjects.get_commit_log(request.session_id, request.lang)).compare_and_append(
        build_last_commit
    )
