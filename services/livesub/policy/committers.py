"""Converts source sentences to commits: by translation, or as captions in the source language."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Protocol

from livesub.bus.base import Bus
from livesub.policy.commit_log import CommitLog
from livesub.policy.last_draft import complete_sentence
from livesub.policy.rules.base import Rule
from livesub.policy.rules.draft_view import DraftView
from livesub.policy.rules.open_sentence import SENTENCE_END, Decision, OpenSentence, build_open_source
from livesub.runtime.model_errors import ModelErrorBudget, StepSkippedError
from livesub.text.languages import uses_spaces
from livesub.text.sentences import MAX_SENTENCE_WORDS
from livesub.text.speech_marks import split_marks
from livesub.v1.messages_pb2 import (
    Commit,
    Draft,
    DraftRequest,
    Gap,
    LanguagePair,
    Session,
    TranslatedSentence,
    Verdict,
    Word,
)

MAX_CONTEXT_BYTES = 1800  # About 500 tokens in any script.


class Committer(Protocol):
    async def extend_sentence(self, words: Sequence[Word], stable_count: int) -> Verdict | None:
        """Stage the text that the open sentence's `words` allow."""

    async def close_sentence(self, words: Sequence[Word], next_words: Sequence[Word]) -> Verdict | None:
        """Stage the rest of a sentence that has ended."""

    def abort_sentence(self) -> None:
        """End the open sentence without further text."""

    def save_state(self, checkpoint: Commit.Checkpoint) -> None: ...

    def restore_state(self, checkpoint: Commit.Checkpoint) -> None: ...


class CaptionCommitter:
    def __init__(self, commits: CommitLog, sentences_only: bool) -> None:
        self._commits, self._sentences_only = commits, sentences_only
        self._emitted_length = 0  # In characters, because a stable word can still gain punctuation.
        self._deferred_words: list[Word] = []  # Of a sentence that was closed inside the emitted text.

    async def extend_sentence(self, words: Sequence[Word], stable_count: int) -> None:
        if words and not self._sentences_only:
            self._emit_words(words[:stable_count], final=False)

    async def close_sentence(self, words: Sequence[Word], next_words: Sequence[Word]) -> None:
        if self._emitted_length > len(self._join_words(words)):
            self._deferred_words += words
        else:
            self._emit_words(words, final=True)
            self._commits.stage_word_times([*self._deferred_words, *words])
            self._emitted_length, self._deferred_words = 0, []

    def abort_sentence(self) -> None:
        if self._emitted_length:
            self._commits.stage_abort()
        self._emitted_length, self._deferred_words = 0, []

    def save_state(self, checkpoint: Commit.Checkpoint) -> None:
        checkpoint.MergeFrom(Commit.Checkpoint(shown=self._emitted_length, carried=self._deferred_words))

    def restore_state(self, checkpoint: Commit.Checkpoint) -> None:
        self._emitted_length, self._deferred_words = checkpoint.shown, list(checkpoint.carried)

    def _join_words(self, words: Sequence[Word]) -> str:
        return "".join(word.text for word in [*self._deferred_words, *words]).lstrip()

    def _emit_words(self, words: Sequence[Word], final: bool) -> None:
        text = self._join_words(words)[self._emitted_length :]
        if text or final:
            self._commits.stage_text(text, words[0].start_ms, words[-1].end_ms, final)
            self._emitted_length += len(text)


class TranslationCommitter:
    def __init__(
        self,
        bus: Bus,
        call_name: str,
        session: Session,
        pair: LanguagePair,
        rule: Rule | None,
        commits: CommitLog,
        errors: ModelErrorBudget,
    ) -> None:
        self._errors = errors
        self._bus, self._call_name, self._session = bus, call_name, session
        self._pair, self._rule, self._commits = pair, rule, commits
        self._sentence = OpenSentence()
        self._deferred_words: list[Word] = []  # A closed sentence that is translated together with the next.
        self._lookahead_count = 0  # Leading words of this sentence that were translated with the previous one.
        self._context: list[TranslatedSentence] = []

    async def extend_sentence(self, words: Sequence[Word], stable_count: int) -> Verdict | None:
        if self._deferred_words and not words:
            return await self.close_sentence([], [])
        rule, sentence = self._rule, self._sentence
        prefix, words, _, leading_count = split_marks(self._get_pending_words(words))
        stable_count = max(0, len(self._deferred_words) + stable_count - self._lookahead_count - leading_count)
        source = build_open_source(rule.select_source_words(words, stable_count)) if rule else []
        if not rule or not source or source == sentence.previous_source:
            return None
        sentence.previous_source, max_source_index = source, max(sentence.source_indices, default=0)
        if not rule.can_commit(len(source), max_source_index):
            return None
        source = [*source[:-1], source[-1] + rule.source_suffix]
        request = self._build_request(sentence, source, rule.max_tokens, whole=not rule.uses_attention)

        async def evaluate_drafts() -> tuple[Draft, DraftView, Decision] | None:
            async with aclosing(self._bus.call_streaming(self._call_name, request, Draft, request.stream)) as drafts:
                async for draft in drafts:
                    view = DraftView.from_draft(draft, source, sentence.previous_text, max_source_index)
                    if decision := sentence.evaluate_draft(rule, view):
                        return draft, view, decision
            return None

        try:
            if not (result := await self._errors.run_step(evaluate_drafts)):
                return None
        except StepSkippedError:  # A later draft covers these words.
            return None
        self._errors.record_success()
        draft, view, decision = result
        prefix = "" if sentence.accepted else prefix
        if text := sentence.apply_decision(decision, draft, view):
            last_index = min(max(sentence.source_indices, default=len(words)), len(words) - 1)
            self._commits.stage_text(prefix + text, words[0].start_ms, words[last_index].end_ms)
        return self._build_verdict(decision, view)

    async def close_sentence(self, words: Sequence[Word], next_words: Sequence[Word]) -> Verdict | None:
        words, self._lookahead_count = self._get_pending_words(words), max(0, self._lookahead_count - len(words))
        sentence = self._sentence
        if not words:
            return None
        # Closing inside source that is already translated would duplicate that part.
        if next_words and sentence.attends_beyond(len(split_marks(words).words)):
            if len(words) < MAX_SENTENCE_WORDS:
                self._deferred_words = words
                return None
            lookahead = next_words[: max(sentence.source_indices) + 1 - len(words)]
            words, self._lookahead_count = [*words, *lookahead], len(lookahead)
        self._sentence, self._deferred_words = OpenSentence(), []
        return await self._translate_rest(sentence, words)

    async def _translate_rest(self, sentence: OpenSentence, words: Sequence[Word]) -> Verdict | None:
        """Stage the final commit of `sentence`, or a gap if the rest of its `words` give no translation."""
        (prefix, speech, suffix, _), span = split_marks(words), (words[0].start_ms, words[-1].end_ms)
        source, accepted = self._commits.blocklist.mask_words([word.text for word in speech]), sentence.accepted
        if not any(map(str.isalnum, "".join(source))):
            self._commits.stage_text(suffix if accepted else (prefix + "".join(source) + suffix).strip(), *span, True)
            return None
        separator = " " * uses_spaces(self._pair.target_lang)
        try:
            text, has_gap, decision, view = await complete_sentence(
                self._request_last_draft, sentence, source, separator
            )
        except StepSkippedError:
            if accepted:
                self._commits.stage_abort()
            self._commits.stage_gap(Gap(start_ms=span[0], end_ms=span[1], reason="error"))
            return None
        self._errors.record_success()
        if text:
            self._commits.stage_text(prefix * (not accepted) + text[len(accepted) :] + suffix, *span, final=True)
        if has_gap:
            self._commits.stage_gap(Gap(start_ms=span[0], end_ms=span[1], reason="untranslated"))
        elif text == sentence.accepted and decision.reason == SENTENCE_END:
            self._extend_context("".join(source).strip(), text)
        return self._build_verdict(decision, view)

    async def _request_last_draft(self, sentence: OpenSentence, source: list[str]) -> Draft:
        request = self._build_request(sentence, source, 0, whole=True)
        return await self._errors.run_step(
            lambda: self._bus.call_unary(self._call_name, request, Draft, request.stream)
        )

    def abort_sentence(self) -> None:
        if self._sentence.accepted:
            self._commits.stage_abort()
        self._sentence, self._deferred_words, self._lookahead_count = OpenSentence(), [], 0

    def save_state(self, checkpoint: Commit.Checkpoint) -> None:
        checkpoint.MergeFrom(
            Commit.Checkpoint(accepted=self._sentence.accepted, looked_at=self._sentence.source_indices)
        )
        checkpoint.MergeFrom(Commit.Checkpoint(carried=self._deferred_words, borrowed=self._lookahead_count))

    def restore_state(self, checkpoint: Commit.Checkpoint) -> None:
        self._sentence = OpenSentence(checkpoint.accepted, source_indices=list(checkpoint.looked_at))
        self._deferred_words, self._lookahead_count = list(checkpoint.carried), checkpoint.borrowed

    def _extend_context(self, source: str, target: str) -> None:
        """Append until the limit, then start over: dropping the oldest sentence would invalidate the KV cache."""
        self._context.append(TranslatedSentence(source=source, target=target))
        if sum(sentence.ByteSize() for sentence in self._context) > MAX_CONTEXT_BYTES:
            del self._context[:-1]

    def _get_pending_words(self, words: Sequence[Word]) -> list[Word]:
        return [*self._deferred_words, *words[self._lookahead_count :]]

    def _build_request(self, sentence: OpenSentence, source: list[str], max_tokens: int, whole: bool) -> DraftRequest:
        return DraftRequest(
            stream=f"{self._session.id}.{self._pair.target_lang}",
            pair=self._pair,
            source=self._commits.blocklist.mask_words(source),  # Their translations may not be on the blocklist.
            terms=self._commits.glossary.find_required_terms(source, self._pair.target_lang),
            accepted=sentence.accepted,
            hint=sentence.hint,
            max_tokens=max_tokens,
            repetition_penalty=self._rule.repetition_penalty if self._rule else 0,
            whole=whole,
            live=self._session.live,
            context=self._context,
        )

    def _build_verdict(self, decision: Decision, view: DraftView) -> Verdict:
        verdict = Verdict(stop_reason=decision.reason)
        if self._session.trace:
            verdict.source = "".join(view.source).strip()
            source_words = [view.source[index].strip() for index in view.find_source_indices()]
            for index, text in enumerate(view.texts[: decision.evaluated_count]):
                source_word = source_words[index] if index < len(source_words) else ""
                verdict.tokens.add(text=text, source_word=source_word, committed=index < decision.committed_count)
        return verdict
