"""Sentence segmentation of timed words."""

from collections.abc import Sequence

from livesub.text.speech_marks import ends_at_mark
from livesub.text.words import ends_sentence
from livesub.v1.messages_pb2 import Word

# A recogniser puts a full stop wherever its audio ends, so the mark counts only after a real pause.
PAUSE_AFTER_MARK_MS, PAUSE_AFTER_CONFIDENT_MARK_MS = 900, 250
PAUSE_MS = 2000
SOFT_MAX_SENTENCE_MS, MAX_SENTENCE_MS = 14_000, 18_000
MAX_SENTENCE_WORDS = 80
CLAUSE_MARKS = (",", ";", ":", "，", "；", "：", "、", "—")


def is_sentence_end(words: Sequence[Word], next_word: Word | None) -> bool:
    """Whether the sentence that consists of `words` so far ends here."""
    texts, next_text = [word.text for word in words], next_word.text if next_word else None
    follows_pause = bool(next_word and next_word.start_ms - words[-1].end_ms >= PAUSE_AFTER_CONFIDENT_MARK_MS)
    return ends_at_mark(texts, next_text or "") or ends_sentence(texts[-1], next_text, texts[:-1], follows_pause)


def find_first_sentence_end(words: Sequence[Word], stable_count: int) -> int | None:
    """Return the first sentence's word count, if it ends within `stable_count` words and another word follows."""
    for index in range(min(stable_count, len(words) - 1)):
        if is_sentence_end(words[: index + 1], words[index + 1]):
            return index + 1
    return None


def ends_at_pause(words: Sequence[Word], pause_ms: int, is_mark_confident: bool = False) -> bool:
    if not words or not ends_sentence(words[-1].text, None):
        return pause_ms >= PAUSE_MS
    return pause_ms >= (PAUSE_AFTER_CONFIDENT_MARK_MS if is_mark_confident else PAUSE_AFTER_MARK_MS)


def find_forced_sentence_end(words: Sequence[Word], stable_count: int, duration_ms: int) -> int | None:
    """Return the word count at which to split an overlong sentence.

    Only the latest stable words are candidates, because earlier ones are already translated.
    """
    if duration_ms >= SOFT_MAX_SENTENCE_MS or len(words) >= MAX_SENTENCE_WORDS:
        for word_count in range(stable_count, max(0, stable_count - 4), -1):
            if words[word_count - 1].text.endswith(CLAUSE_MARKS):
                return word_count
    return stable_count if duration_ms >= MAX_SENTENCE_MS or len(words) >= MAX_SENTENCE_WORDS else None
