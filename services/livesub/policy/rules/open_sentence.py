"""The translation state of the sentence in progress, for one language."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from livesub.policy.rules import draft_faults
from livesub.policy.rules.base import Rule, StopPoint
from livesub.policy.rules.boundaries import find_word_starts, round_down_to_word
from livesub.policy.rules.draft_view import DraftView
from livesub.text.repetition import find_loop_in_word, find_repetition_start
from livesub.text.sentences import find_first_sentence_end
from livesub.text.words import normalize_continuation, split_words
from livesub.v1.messages_pb2 import Draft, Word

SENTENCE_END = "sentence end"  # The stop reason of a last draft that has no fault.
MIN_UNSUPPORTED_LAST_TOKENS = 3  # Fewer may be only a particle and the end mark.
_END_MARKS = ".!?…。！？"


@dataclass(frozen=True)
class Decision:
    committed_count: int  # Tokens.
    evaluated_count: int  # Tokens that the decision depends on. Later ones may or may not have arrived.
    reason: str
    skipped: range = range(0)  # Tokens among the committed ones that are left out.


def build_open_source(words: Sequence[Word]) -> list[str]:
    """Return an open sentence's source words, up to any unconfirmed sentence end and without its end mark."""
    texts = [word.text for word in words[: find_first_sentence_end(words, len(words))]]
    texts[-1:] = [text.rstrip(_END_MARKS) for text in texts[-1:]]
    return texts if any(map(str.isalnum, "".join(texts))) else []


@dataclass
class OpenSentence:
    accepted: str = ""
    hint: list[int] = field(default_factory=list)  # The previous draft's uncommitted tokens.
    previous_text: str = ""  # The text of `hint`.
    previous_source: list[str] = field(default_factory=list)
    source_indices: list[int] = field(default_factory=list)  # Per committed word, the source word it attends to.

    def evaluate_draft(self, rule: Rule, draft: DraftView) -> Decision | None:
        """Return None if the decision needs more tokens."""
        stop = rule.find_stop_point(draft)
        if stop is None and not draft.is_complete:
            return None
        # The last word is committed only if the rule explicitly stops after it, as hold:0 does.
        accepts_all = stop is not None and stop.token_index == len(draft.texts)
        stop = stop or StopPoint(len(draft.attention) if rule.uses_attention else len(draft.texts), "end of draft")
        committed_count = stop.token_index if accepts_all else round_down_to_word(draft.texts, stop.token_index)
        evaluated_count = stop.token_index + 1 if rule.uses_attention else len(draft.texts)
        texts = draft.texts[:committed_count]
        if (start := self._find_loop(texts, draft.source)) is not None:
            return Decision(start, evaluated_count, "loop")
        if draft_faults.is_unsupported(draft, committed_count):
            return Decision(0, evaluated_count, "no source")
        # A model that has begun in the source language continues in it.
        if not self.accepted and draft_faults.is_pure_copy("".join(texts), draft.source):
            return Decision(0, evaluated_count, "copy")
        return Decision(committed_count, evaluated_count, stop.reason)

    def evaluate_final_draft(self, draft: DraftView, is_truncated: bool) -> Decision:
        """Commit a closed sentence's draft without surplus repetitions, or only its part before a fault."""
        texts, source, count = draft.texts, draft.source, len(draft.texts)
        if draft_faults.is_unsupported(draft, count, MIN_UNSUPPORTED_LAST_TOKENS):
            return Decision(0, count, "no source")
        if draft_faults.is_untranslated("".join(texts), source):
            return Decision(0, count, "copy")
        if (start := self._find_loop(texts, source) if is_truncated else _find_loop_in_word(texts, source)) is not None:
            return Decision(start, count, "loop")
        words = split_words(self.accepted + "".join(texts))
        if surplus := draft_faults.find_surplus_copies(words, source):
            # Keep the last copy, which has the closing punctuation.
            first, last = surplus.start - surplus.size, surplus.start + (surplus.copy_count - 1) * surplus.size
            if self._find_token_index(texts, words[:first]) == 0 and self.accepted:
                first, last = first + surplus.size, last + surplus.size
            skipped = range(self._find_token_index(texts, words[:first]), self._find_token_index(texts, words[:last]))
            return Decision(count, count, SENTENCE_END, skipped)
        return Decision(count, count, SENTENCE_END)

    def apply_decision(self, decision: Decision, draft: Draft, view: DraftView) -> str:
        """Accept the committed tokens, and return their text."""
        committed = view.texts[: decision.committed_count]
        kept = "".join(text for index, text in enumerate(committed) if index not in decision.skipped)
        text = normalize_continuation(self.accepted, "".join(split_words(kept)))
        self.accepted += text
        deferred = draft.tokens[decision.committed_count : decision.evaluated_count]
        self.hint, self.previous_text = [token.id for token in deferred], "".join(token.text for token in deferred)
        if text:
            indices = view.find_source_indices()
            self.source_indices += [indices[at] for at in [0, *find_word_starts(committed)] if at < len(indices)]
        return text

    def attends_beyond(self, word_count: int) -> bool:
        """Return whether the accepted text translates source words after the first `word_count`."""
        beyond = [index >= word_count for index in self.source_indices]
        return sum(beyond) > 1 or any(beyond[-1:])  # A single earlier outlier is noise.

    def _find_loop(self, texts: Sequence[str], source: Sequence[str]) -> int | None:
        """Return the index of the token at which the draft repeats a phrase more often than the source does."""
        accepted_words, words = split_words(self.accepted), split_words(self.accepted + "".join(texts))
        repeat_count, offset = 2, 0  # `offset` skips repetitions that are already committed.
        while find_repetition_start(source, repeat_count) is not None:
            repeat_count += 1
        while (start := find_repetition_start(accepted_words[offset:], repeat_count)) is not None:
            offset += start
        if (start := find_repetition_start(words[offset:], repeat_count)) is None:
            return _find_loop_in_word(texts, source)
        return self._find_token_index(texts, words[: offset + start])

    def _find_token_index(self, texts: Sequence[str], preceding_words: Sequence[str]) -> int:
        """`preceding_words` include the accepted text."""
        length = len("".join(preceding_words).strip()) - len(self.accepted)
        return _find_word_start(texts, length + (not self.accepted and "".join(texts)[:1].isspace()))


def _find_loop_in_word(texts: Sequence[str], source: Sequence[str]) -> int | None:
    offset = find_loop_in_word("".join(texts))
    return None if offset is None or find_loop_in_word("".join(source)) is not None else _find_word_start(texts, offset)


def _find_word_start(texts: Sequence[str], max_offset: int) -> int:
    """Return the index of the last token that starts a word at or before `max_offset` characters."""
    starts = [*find_word_starts(texts), len(texts)]
    return max((index for index in starts if len("".join(texts[:index])) <= max_offset), default=0)
