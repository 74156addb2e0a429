"""Captioners' marks around speech: `[MUSIC]`, `(laughs)`, `>> NAME:`, a dialogue dash, and `♪ lyrics ♪`."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from livesub.v1.messages_pb2 import Word

_NOTES = "♪♫♬♩"
_CLOSING_MARKS = {"[": "]", "(": ")", "（": "）", "【": "】"} | dict.fromkeys(_NOTES, _NOTES)
_SPEAKER = r"\s*(?:>>+|[-–—](?=\s|\p{Lu}))?\s*(?:\p{Lu}[\p{Lu}\d .'-]{1,24}:(?:\s+|$))?"
_PREFIX = regex.compile(rf"{_SPEAKER}(?P<opening>[\[(（【]\s*|[{_NOTES}][{_NOTES}\s]*)?")
_ALWAYS_STARTS_SENTENCE = regex.compile(r"\s*(>>|\[\p{Lu}{2})")


class MarkedSpeech(NamedTuple):
    prefix: str
    words: list[Word]  # Without the marks.
    suffix: str
    leading_count: int  # The words that consist of the prefix only.


def split_marks(words: Sequence[Word]) -> MarkedSpeech:
    """Separate the marks at the start of a sentence, and the one that closes them, from its speech."""
    text = "".join(word.text for word in words)
    if not (prefix := _PREFIX.match(text)) or not prefix[0].strip():
        return MarkedSpeech("", list(words), "", 0)
    closing = _CLOSING_MARKS.get((prefix["opening"] or " ")[0], "")
    start, end = prefix.end(), max(prefix.end(), len(text.rstrip(closing + " ")))
    speech, leading_count, offset = [], 0, 0
    for word in words:
        if inner := word.text[max(0, start - offset) : max(0, end - offset)]:
            speech.append(Word(text=inner, start_ms=word.start_ms, end_ms=word.end_ms, doubt=word.doubt))
        leading_count, offset = leading_count + (not speech), offset + len(word.text)
    return MarkedSpeech(prefix[0].lstrip(), speech, text[end:], leading_count)


def ends_at_mark(texts: Sequence[str], next_text: str) -> bool:
    """Whether a mark ends the sentence whose words so far are `texts`."""
    last_character, next_character = texts[-1][-1:], next_text.lstrip()[:1]
    if _ALWAYS_STARTS_SENTENCE.match(next_text):
        return any(map(str.isalnum, "".join(texts))) or last_character in _NOTES
    if not any(character and character in "])）】" + _NOTES for character in (last_character, next_character)):
        return False
    prefix = _PREFIX.match(text := "".join(texts))
    assert prefix  # All of its parts are optional.
    if not (opening := (prefix["opening"] or "")[:1]):
        return bool(next_character) and next_character in _NOTES and prefix.end() < len(text)
    is_closed = last_character in _CLOSING_MARKS[opening]
    return is_closed and (opening not in _NOTES or prefix.end() < len(text) or len(texts) > 1)
