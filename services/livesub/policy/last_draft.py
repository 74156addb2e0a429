"""Completes the translation of a sentence that has ended, in parts if its last draft has a fault."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from livesub.policy.rules.draft_faults import find_omitted_words
from livesub.policy.rules.draft_view import DraftView
from livesub.policy.rules.open_sentence import SENTENCE_END, Decision, OpenSentence
from livesub.text.numbers import find_omitted_numbers
from livesub.text.sentences import CLAUSE_MARKS
from livesub.v1.messages_pb2 import Draft

MAX_RETRY_DEPTH = 3  # How often the source is halved.

type DraftFunction = Callable[[OpenSentence, list[str]], Awaitable[Draft]]


class Completion(NamedTuple):
    text: str  # Of the whole sentence, including what was accepted before.
    has_gap: bool
    decision: Decision  # On the first of the drafts.
    view: DraftView


async def complete_sentence(
    request_draft: DraftFunction, sentence: OpenSentence, source: list[str], separator: str
) -> Completion:
    """`separator` goes between the translations of parts."""
    decision, view = await _apply_last_draft(request_draft, sentence, source)
    indices, rest = sentence.source_indices, list[str]()
    if decision.reason != SENTENCE_END:
        rest = source[max(indices, default=-1) + 1 :] if sentence.accepted else source
    elif indices:
        rest = find_omitted_words(source, max(view.find_source_indices()[:-1] + indices))
    parts = await _translate_parts(request_draft, rest, 0, try_whole=bool(sentence.accepted))
    text = separator.join(filter(None, [sentence.accepted, *parts]))
    if text and (numbers := find_omitted_numbers("".join(source), text)):
        text += f" ({', '.join(numbers)})"
    return Completion(text, not text or None in parts, decision, view)


async def _apply_last_draft(
    request_draft: DraftFunction, sentence: OpenSentence, source: list[str]
) -> tuple[Decision, DraftView]:
    view = DraftView.from_draft(draft := await request_draft(sentence, source), source)
    decision = sentence.evaluate_final_draft(view, is_truncated=draft.end == Draft.TOKEN_LIMIT)
    sentence.apply_decision(decision, draft, view)
    return decision, view


async def _translate_parts(
    request_draft: DraftFunction, source: list[str], depth: int, try_whole: bool = True
) -> list[str | None]:
    """Translate `source` in halves, on which a model seldom fails in the same way. None is a part that failed."""
    if not any(map(str.isalnum, "".join(source))):
        return []
    if try_whole:
        decision, _ = await _apply_last_draft(request_draft, part := OpenSentence(), source)
        if decision.reason == SENTENCE_END:
            return [part.accepted]
    if len(source) == 1 or depth == MAX_RETRY_DEPTH:
        return [None]
    half = len(source) / 2
    index = min(range(1, len(source)), key=lambda at: abs(at - half) - half * source[at - 1].endswith(CLAUSE_MARKS))
    first_parts = await _translate_parts(request_draft, source[:index], depth + 1)
    return first_parts + await _translate_parts(request_draft, source[index:], depth + 1)
