"""One session's loop from transcripts to commits, for one language."""

import logging
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import ExitStack, aclosing

from livesub.bus import subjects
from livesub.bus.base import Bus, Entry
from livesub.bus.session_languages import list_allowed_langs
from livesub.bus.session_store import apply_session_updates
from livesub.errors import ConflictError, LivesubError, UnavailableError, UsageError
from livesub.policy.commit_log import CommitLog
from livesub.policy.committers import CaptionCommitter, Committer, TranslationCommitter
from livesub.policy.rules.factory import create_rule
from livesub.runtime import metrics, tracing
from livesub.runtime.admission import AdmissionController, UtilizationMeter
from livesub.runtime.model_errors import ModelErrorBudget
from livesub.text.languages import AUTO
from livesub.v1.messages_pb2 import (
    Assignment,
    Commit,
    Gap,
    LanguagePair,
    Progress,
    Sentence,
    Transcript,
    Translator,
    Verdict,
    Word,
)

log = logging.getLogger(__name__)

MAX_BACKLOG_MS = 30_000  # A live sentence that has been queued for longer is skipped.
VERBATIM_PROGRESS_INTERVAL = 50  # Chunks. The gateway needs that progress only to bound the backlog.


class PolicyWorker:
    def __init__(self, bus: Bus, assignment: Assignment, admission_by_model: Mapping[str, AdmissionController]) -> None:
        self._bus, self._assignment, self._admission_by_model = bus, assignment, admission_by_model
        self._session, self._lang = assignment.session, assignment.target_lang
        self._transcript_log = subjects.get_transcript_log(self._session.id)
        self._commits = CommitLog(bus, self._session, self._lang, assignment.checkpoint_key)
        self._errors = ModelErrorBudget(subjects.MT_ENGINE)
        self._committers: dict[str, Committer | None] = {}  # By source language. None: it cannot be translated.
        self._utilization, self._exit_stack = UtilizationMeter(), ExitStack()

    @property
    def _committer(self) -> Committer | None:
        return self._committers.get(self._commits.source_lang)

    async def run_assignment(self) -> AsyncGenerator[Progress]:
        session, commits, assignment = self._session, self._commits, self._assignment
        if not await commits.restore_checkpoint():
            return
        with self._exit_stack:
            if assignment.joins and (latest := await self._bus.get_last_entry(self._transcript_log)):
                commits.reset_checkpoint(
                    Commit.Checkpoint(transcript_after=latest.position - 1, transcript_seq=max(1, latest.message.seq))
                )
            for lang in list_allowed_langs(session):
                if lang != AUTO:
                    self._committers[lang] = await self._create_committer(lang)
            commits.source_lang = commits.source_lang or session.source_lang
            if commits.source_lang != AUTO and (committer := await self._get_committer(commits.source_lang)):
                committer.restore_state(commits.checkpoint)
            if assignment.joins or assignment.resumes:
                metrics.FAILOVERS.labels(subjects.POLICY).inc(assignment.resumes)
                await commits.fence_previous_writer()
            yield Progress(seq=commits.checkpoint.transcript_seq - 1, commit_seq=commits.seq)
            try:
                async with (
                    apply_session_updates(self._bus, session, commits.apply_session_update),
                    aclosing(self._consume_transcripts()) as progress_updates,
                ):
                    async for progress in progress_updates:
                        yield progress
                        if commits.is_language_removed:
                            return
                self._errors.check_any_success()
            except UnavailableError, ConflictError:
                raise  # Another worker resumes the log.
            except LivesubError as error:
                await commits.end_log(str(error))
                raise
            await commits.end_log(commits.transcript.error)

    async def _get_committer(self, source_lang: str) -> Committer | None:
        """A detected language that no model translates gives gaps, since the next sentence may be in another."""
        if source_lang not in self._committers:
            try:
                self._committers[source_lang] = await self._create_committer(source_lang)
            except UnavailableError:
                raise
            except LivesubError as error:
                log.warning("session %s, %s: %s", self._session.id, self._lang, error)
                self._committers[source_lang] = None
        return self._committers[source_lang]

    async def _create_committer(self, source_lang: str) -> Committer:
        session, assignment = self._session, self._assignment
        rule = create_rule(session.policy, session.latency)
        if self._lang == source_lang or self._commits.follows_source:
            return CaptionCommitter(self._commits, sentences_only=rule is None or self._commits.is_verbatim)
        pair = LanguagePair(source_lang=source_lang, target_lang=self._lang)
        translator = await self._bus.call_unary(subjects.MT_ENGINE, pair, Translator)
        if rule and rule.uses_attention and not translator.has_heads:
            raise UsageError(f"{translator.model} has no head file: run livesub calibrate, or use --policy agreement")
        admission = self._admission_by_model[translator.model]
        if not assignment.resumes and not assignment.joins and source_lang in list_allowed_langs(session):
            admission.check_capacity(translator.model)
        self._exit_stack.enter_context(admission.track_session(self._utilization, session.live))
        return TranslationCommitter(self._bus, translator.call, session, pair, rule, self._commits, self._errors)

    async def _consume_transcripts(self) -> AsyncGenerator[Progress]:
        session, commits = self._session, self._commits
        expected_seq = commits.checkpoint.transcript_seq
        async with aclosing(self._bus.read_log(self._transcript_log, commits.checkpoint.transcript_after)) as batches:
            async for batch in batches:
                received_at, latest = time.monotonic(), batch[-1].message
                metrics.QUEUE_DEPTH.labels(subjects.POLICY).observe(len(batch))
                for entry in batch:
                    if (transcript := entry.message).seq < expected_seq:
                        continue
                    if transcript.seq > expected_seq:
                        await self._skip_expired_transcripts(entry)
                    expected_seq = transcript.seq + 1
                    backlog_ms = latest.audio_ms - transcript.audio_ms + (time.monotonic() - received_at) * 1000
                    step_ms = transcript.audio_ms - commits.transcript.audio_ms
                    with ExitStack() as telemetry:
                        if not commits.is_verbatim:
                            step = metrics.measure_step(subjects.POLICY, step_ms, transcript.sent_unix_s)
                            telemetry.enter_context(tracing.start_span("policy", entry.headers, session=session.id))
                            telemetry.enter_context(step)
                            telemetry.enter_context(self._utilization.measure_busy_time())
                        verdicts = await self._process_transcript(
                            entry,
                            is_overdue=session.live and backlog_ms > MAX_BACKLOG_MS,
                            is_superseded=session.live and transcript.seq < latest.seq,
                        )
                    if not commits.is_verbatim or transcript.seq % VERBATIM_PROGRESS_INTERVAL == 0:
                        yield Progress(seq=transcript.seq, verdicts=verdicts, commit_seq=commits.seq)
                    if transcript.last:
                        return

    async def _skip_expired_transcripts(self, entry: Entry[Transcript]) -> None:
        start_ms = self._commits.transcript.audio_ms
        if not self._session.live:
            raise LivesubError(f"the transcript from {start_ms} ms is no longer retained")
        if self._committer:
            self._committer.abort_sentence()
        self._commits.stage_gap(Gap(start_ms=start_ms, end_ms=entry.message.audio_ms))
        await self._flush_steps(entry, 0)

    async def _process_transcript(
        self, entry: Entry[Transcript], is_overdue: bool, is_superseded: bool
    ) -> list[Verdict]:
        """Each closed sentence and each gap is a checkpointed step. Processing the open sentence is idempotent."""
        transcript, commits, results = entry.message, self._commits, []
        commits.transcript, open_lang = transcript, transcript.lang or self._session.source_lang
        completed_steps = commits.checkpoint.steps if commits.checkpoint.transcript_seq == transcript.seq else 0
        steps: list[Sentence | Gap] = sorted([*transcript.closed, *transcript.gaps], key=_get_start_ms)
        for index, step in enumerate(steps[completed_steps:], completed_steps):
            if isinstance(step, Gap):
                await self._finish_sentence(entry, index)
                commits.stage_gap(step)
            else:
                await self._select_language(lang := step.lang or open_lang, entry, index)
                following = steps[index + 1] if index + 1 < len(steps) else Sentence(words=transcript.open)
                if not isinstance(following, Sentence) or (following.lang or open_lang) != lang:
                    following = Sentence()
                results.append(await self._close_sentence(step, following.words, is_overdue))
            await self._flush_steps(entry, index + 1)
        if transcript.open:
            await self._select_language(open_lang, entry, len(steps))
        if self._committer and not is_superseded:
            results.append(await self._committer.extend_sentence(transcript.open, transcript.stable_words))
        await self._flush_steps(entry, len(steps))
        for verdict in (verdicts := list(filter(None, results))):
            metrics.DRAFT_STOPS.labels(verdict.stop_reason).inc()
        return verdicts

    async def _close_sentence(self, sentence: Sentence, next_words: Sequence[Word], is_overdue: bool) -> Verdict | None:
        if self._committer and not is_overdue:
            return await self._committer.close_sentence(sentence.words, next_words)
        gap = Gap(start_ms=sentence.words[0].start_ms, end_ms=sentence.words[-1].end_ms)
        if self._committer:
            self._committer.abort_sentence()
        else:
            gap.reason, gap.lang = "language", self._commits.source_lang
        self._commits.stage_gap(gap)
        return None

    async def _select_language(self, source_lang: str, entry: Entry[Transcript], steps: int) -> None:
        if source_lang != self._commits.source_lang:
            await self._finish_sentence(entry, steps)
            await self._get_committer(source_lang)
            self._commits.source_lang = source_lang

    async def _finish_sentence(self, entry: Entry[Transcript], steps: int) -> None:
        """Commit any deferred words, and end a sentence whose unstable words the recogniser has withdrawn."""
        if committer := self._committer:
            await committer.extend_sentence([], 0)
            await self._flush_steps(entry, steps)
            committer.abort_sentence()
            await self._flush_steps(entry, steps)

    async def _flush_steps(self, entry: Entry[Transcript], steps: int) -> None:
        """Checkpoint the first `steps` steps of `entry`, and write any staged commit."""
        checkpoint = Commit.Checkpoint(
            transcript_after=entry.position - 1, transcript_seq=entry.message.seq, steps=steps
        )
        if self._committer:
            self._committer.save_state(checkpoint)
        await self._commits.flush_commit(checkpoint)


def _get_start_ms(step: Sentence | Gap) -> int:
    return step.start_ms if isinstance(step, Gap) else step.words[0].start_ms
