"""The sessions' input: a repeating cycle of numbered words. It is deterministic, so all processes agree on it."""

import itertools
import random
from collections.abc import Iterator, Sequence

from livesub.messages.audio import BYTES_PER_MS
from livesub.v1.messages_pb2 import Commit, Word
from tests.support.scripted import WORD_MS, synthesize_speech

PAUSE_MS = 640


def _build_script(word_count: int) -> tuple[list[Word], bytes]:
    rng, words, pcm = random.Random(0), list[Word](), bytearray()
    while len(words) < word_count:
        sentence = " ".join(f"word{len(words) + index}" for index in range(rng.randint(3, 14)))
        for text in f"{sentence.capitalize()}.".split():
            start_ms = len(pcm) // BYTES_PER_MS
            words.append(Word(text=text, start_ms=start_ms, end_ms=start_ms + WORD_MS))
            pcm += synthesize_speech(text)
        pcm += bytes(PAUSE_MS * BYTES_PER_MS * (rng.random() < 0.2))
    return words, bytes(pcm)


WORDS, PCM = _build_script(500)
CYCLE_MS = len(PCM) // BYTES_PER_MS


def generate_words() -> Iterator[Word]:
    for offset in itertools.count(0, CYCLE_MS):
        for word in WORDS:
            yield Word(text=word.text, start_ms=offset + word.start_ms, end_ms=offset + word.end_ms)


def find_sentence_end(after_ms: int) -> int:
    return next(word.end_ms for word in generate_words() if word.end_ms >= after_ms and word.text.endswith("."))


def find_mismatch(log: Sequence[Commit], end_ms: int, live: bool) -> str:
    """Describe the first difference between `log` and the script, if any. If `live`, gaps may omit words."""
    gaps = [commit for commit in log if commit.gap]
    if gaps and not live:
        return "unexpected gap in a session that is not live"
    text = "".join(commit.text for commit in log).split()[::-1]
    for word in itertools.takewhile(lambda word: word.start_ms < end_ms, generate_words()):
        expected = word.text if log[0].lang == "en" else word.text.upper()
        near_gap = any(gap.start_ms <= word.end_ms and word.start_ms <= gap.end_ms for gap in gaps)
        if text and (text[-1] == expected or (near_gap and text[-1] == f"{expected}.")):
            text.pop()
        elif not near_gap:
            return f"at {word.start_ms} ms, expected {expected} but found {text[:-4:-1]}"
    return f"unexpected trailing words {text[:-4:-1]}" if text else ""
