"""Reads subtitle files and tables of word times, which are input that needs no speech recognition."""

import bisect
from itertools import accumulate, pairwise
from pathlib import Path

from livesub.errors import LivesubError
from livesub.gateway.feeds.cue import Cue
from livesub.gateway.feeds.subtitle_parser import parse_subtitles
from livesub.gateway.feeds.word_table import parse_table
from livesub.text.delimited import LineError, split_numbered_lines
from livesub.text.files import read_text_file
from livesub.text.words import is_spaceless, split_words
from livesub.v1.messages_pb2 import Word

MAX_BYTES = 10_000_000  # over a day of speech at a row per word

_SUBTITLE_SUFFIXES = (".srt", ".vtt")
_TABLE_SUFFIXES = (".tsv", ".csv")


def is_timed_text(source: str) -> bool:
    return source.lower().endswith(_SUBTITLE_SUFFIXES + _TABLE_SUFFIXES)


def read_timed_text(path: Path) -> list[Word]:
    """Read a file of at most `MAX_BYTES`. Words include their leading space; times never decrease."""
    suffix = path.suffix.lower()
    try:
        lines = split_numbered_lines(read_text_file(path, MAX_BYTES, LivesubError))
        words = _split_cues(
            parse_subtitles(lines, suffix == ".vtt") if suffix in _SUBTITLE_SUFFIXES else parse_table(lines)
        )
    except LineError as error:
        raise LivesubError(f"{path}, {error}") from None
    if not words:
        raise LivesubError(f"{path} contains no timed words")
    return words


def _split_cues(cues: list[Cue]) -> list[Word]:
    """Split cues into words, dividing each cue's duration in proportion to word length.

    A cue's speech ends where the next cue starts, however long it is displayed.
    """
    words: list[Word] = []
    previous, start_times = Word(), [cue.start_ms for cue in cues if cue.text.strip()]
    for cue in cues:
        text, next_index = " ".join(cue.text.split()), bisect.bisect_right(start_times, cue.start_ms)
        duration_ms = min([cue.end_ms, *start_times[next_index : next_index + 1]]) - cue.start_ms
        needs_space = words and not (is_spaceless(previous.text[-1]) and is_spaceless(text[:1]))
        word_texts = split_words(" " + text if needs_space else text)
        offsets = [0, *accumulate(len(word_text.strip()) for word_text in word_texts)]
        times = [cue.start_ms + duration_ms * offset // max(offsets[-1], 1) for offset in offsets]
        for word_text, (start_ms, end_ms) in zip(word_texts, pairwise(times), strict=True):
            start_ms, end_ms = (
                max(start_ms, previous.start_ms),
                max(end_ms, previous.end_ms),
            )  # Cues may start together.
            words.append(previous := Word(text=word_text, start_ms=start_ms, end_ms=end_ms))
    return words
