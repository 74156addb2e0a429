"""Splits a session's input into chunks: audio by sample count, timed words by timestamp. No I/O."""

from collections.abc import Iterable, Iterator

from livesub.errors import UsageError
from livesub.messages.audio import BYTES_PER_MS
from livesub.text import sentences
from livesub.text.languages import uses_spaces
from livesub.text.words import SPACELESS, split_words
from livesub.v1.messages_pb2 import AudioChunk, TimedWords, Transcript, Word

MAX_WORD_LENGTH = 200  # Characters.


class AudioChunker:
    def __init__(self, chunk_ms: int, start_ms: int = 0) -> None:
        self._chunk_bytes = chunk_ms * BYTES_PER_MS
        self._pending = bytearray()
        self._start_ms = start_ms

    @property
    def received_bytes(self) -> int:
        return self._start_ms * BYTES_PER_MS + len(self._pending)

    @property
    def received_ms(self) -> int:
        return self.received_bytes // BYTES_PER_MS

    def push_audio(self, pcm: bytes) -> Iterator[AudioChunk]:
        self._pending += pcm
        while len(self._pending) >= self._chunk_bytes:
            yield self._pop_chunk(self._chunk_bytes, last=False)

    def flush_audio(self) -> Iterator[AudioChunk]:
        chunk = self._pop_chunk(len(self._pending) // BYTES_PER_MS * BYTES_PER_MS, last=False)
        chunk.stalled = True
        yield chunk

    def finish_input(self) -> AudioChunk:
        return self._pop_chunk(len(self._pending) // 2 * 2, last=True)

    def _pop_chunk(self, size: int, last: bool) -> AudioChunk:
        chunk = AudioChunk(start_ms=self._start_ms, pcm=bytes(self._pending[:size]), last=last)
        del self._pending[:size]
        self._start_ms += size // BYTES_PER_MS
        return chunk


class WordChunker:
    """Converts timed words into the transcripts that an error-free recogniser would produce."""

    def __init__(self, chunk_ms: int, lang: str) -> None:
        self._chunk_ms, self._separator = chunk_ms, " " * uses_spaces(lang)
        self._pending = Transcript()
        self._open_words: list[Word] = []
        self._seq = self._sent_ms = self._received_ms = 0
        self._changed = False
        self._previous_text, self._has_own_spaces = "", False

    def push_words(self, words: Iterable[Word]) -> Iterator[Transcript]:
        """Add `words`, which are in time order. Yield a transcript at each chunk boundary that they pass."""
        for word in words:
            if len(word.text) > MAX_WORD_LENGTH:
                raise UsageError(f"a word of {len(word.text)} characters is over the limit of {MAX_WORD_LENGTH}")
            if word.end_ms < word.start_ms:
                raise UsageError(f"the word at {word.start_ms} ms ends before it starts")
            yield from self._advance_clock(word.end_ms - 1, next_word=word)
            for text in split_words(self._get_separator(word.text) + word.text):
                self._add_word(Word(text=text, start_ms=word.start_ms, end_ms=word.end_ms))
            self._received_ms = max(self._received_ms, word.end_ms)
            if len(self._pending.closed) >= sentences.MAX_SENTENCE_WORDS:
                yield self._emit_transcript(self._received_ms)

    def flush_words(self, heard_ms: int, close_sentence: bool = False) -> Iterator[Transcript]:
        """Yield any pending change now. No later word ends before `heard_ms`."""
        self._received_ms = max(self._received_ms, heard_ms)
        self._close_sentence(len(self._open_words) * close_sentence)
        self._close_if_ended(self._received_ms, None)
        if self._changed:
            yield self._emit_transcript(self._received_ms)

    def build_transcript(self, words: TimedWords) -> Transcript:
        """Add `words` and return a single transcript, however many chunk boundaries they pass."""
        seq, close_sentence = self._seq, words.ends_sentence or words.last
        transcripts = [*self.push_words(words.words), *self.flush_words(words.heard_ms, close_sentence)]
        self._seq, self._pending.last = seq, words.last
        self._pending.closed.extend(sentence for transcript in transcripts for sentence in transcript.closed)
        return self._emit_transcript(self._received_ms)

    def restore_state(self, latest: Transcript) -> None:
        self._open_words, self._seq = list(latest.open), latest.seq
        self._sent_ms = self._received_ms = latest.audio_ms

    def finish_input(self) -> Transcript:
        self._close_sentence(len(self._open_words))
        self._pending.last = True
        return self._emit_transcript(self._received_ms)

    def _get_separator(self, text: str) -> str:
        """No space separates the characters of a spaceless script, nor borders them if the input brings its spaces."""
        self._has_own_spaces |= text[:1].isspace()
        is_spaceless = [bool(SPACELESS.search(word)) for word in (self._previous_text, text)]
        self._previous_text = text
        return "" if all(is_spaceless) or (self._has_own_spaces and any(is_spaceless)) else self._separator

    def _advance_clock(self, to_ms: int, next_word: Word) -> Iterator[Transcript]:
        boundary_ms = (self._sent_ms // self._chunk_ms + 1) * self._chunk_ms
        while boundary_ms <= to_ms and (self._open_words or self._changed):
            self._close_if_ended(min(boundary_ms, next_word.start_ms), next_word)
            if self._changed:
                yield self._emit_transcript(boundary_ms)
            boundary_ms += self._chunk_ms
            if boundary_ms > next_word.start_ms and not self._changed:
                break
        self._close_if_ended(next_word.start_ms, next_word)
        self._sent_ms = max(self._sent_ms, to_ms // self._chunk_ms * self._chunk_ms)

    def _close_if_ended(self, silent_until_ms: int, next_word: Word | None) -> None:
        if self._open_words:
            last = self._open_words[-1]
            paused = silent_until_ms - last.end_ms >= sentences.PAUSE_MS
            if paused or sentences.is_sentence_end(self._open_words, next_word):
                self._close_sentence(len(self._open_words))

    def _add_word(self, word: Word) -> None:
        self._close_if_ended(word.start_ms, word)
        forced_end = sentences.find_forced_sentence_end(self._open_words, len(self._open_words), duration_ms=0)
        self._close_sentence(forced_end or 0)
        self._open_words.append(word)
        self._changed = True

    def _close_sentence(self, word_count: int) -> None:
        if word_count:
            self._pending.closed.add(words=self._open_words[:word_count])
            del self._open_words[:word_count]
            self._changed = True

    def _emit_transcript(self, audio_ms: int) -> Transcript:
        transcript, self._pending = self._pending, Transcript()
        self._seq += 1
        self._sent_ms, self._changed = max(self._sent_ms, audio_ms), False
        transcript.seq, transcript.audio_ms, transcript.stable_words = self._seq, self._sent_ms, len(self._open_words)
        transcript.open.extend(self._open_words)
        return transcript
