"""The audio since the last sentence end, and the words recognised in it. No I/O and no models."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from livesub.messages.audio import BYTES_PER_MS, decode_pcm
from livesub.models.vad import CONFIDENT_AFTER_FRAMES, FRAME_MS, VoiceActivity
from livesub.text import sentences
from livesub.text.words import ends_sentence
from livesub.v1.messages_pb2 import Gap, Sentence, Transcript, Word

FRAME_BYTES = FRAME_MS * BYTES_PER_MS
MARGIN_FRAMES = 10  # Kept before and after speech.
CUT_SEARCH_FRAMES = 7  # The search radius for the quietest frame near an aligned word boundary.
SHORT_PAUSE_FRAMES = 6  # With estimated word times, a pause of this length ends an overlong sentence.
OVERLAP_WORDS = 3
# A word with higher uncertainty is not stable until this much audio follows it.
MAX_UNCERTAINTY, UNCERTAIN_WORD_DELAY_MS = 0.5, 2000
MAX_CONTEXT_LENGTH = 1000  # Characters.
MAX_TAIL_MS = 22_000  # With one more step of 5 s, the tail still fits Whisper's window and one message.
# Speech after the last word that is recognised again by itself: at the end of an utterance, after a sentence's end
# mark, and otherwise. Whisper often ends its text where the speaker changes.
UNCOVERED_AT_END_MS, UNCOVERED_AFTER_MARK_MS, UNCOVERED_MS = 600, 1000, 1800
MAX_WORD_MS, MAX_WORD_MS_PER_CHARACTER = 900, 70  # A word that spans more speech also spans omitted words.
MIN_GAP_MS, MAX_WORDLESS_MS = 500, 6000  # Of speech that gave no words.


class AudioTail:
    """Without `window_ms`, audio is trimmed at the end of each sentence.

    With it, the audio of old stable words is trimmed continuously, towards that length. The last `OVERLAP_WORDS` keep
    their audio, even after a sentence end, so that an inexact cut neither loses nor duplicates a word.
    """

    def __init__(self, start_ms: int = 0, window_ms: int | None = None) -> None:
        self.start_ms, self._window_ms = start_ms, window_ms
        self.context = ""  # The end of the text before `words`.
        self.words: list[Word] = []
        self.stable_count = 0  # Leading words on which two consecutive hypotheses agreed.
        self.trimmed_count = 0  # Leading words whose audio has been trimmed.
        self.closed_count = 0  # Leading words of sentences that have ended.
        self._pcm = bytearray()
        self._activity: list[VoiceActivity] = []  # Per frame.
        self._recognised_ms = start_ms
        self._has_estimated_times = self._is_end_confident = False
        # The end of speech that the last hypothesis skipped, and then of that speech as an utterance of its own.
        self._omission_end_ms = self.limit_ms = 0

    @classmethod
    def from_transcript(cls, transcript: Transcript, window_ms: int | None) -> Self:
        """Restore the words. The caller must append their audio again."""
        checkpoint = transcript.checkpoint
        tail = cls(checkpoint.start_ms, window_ms)
        tail.words = [*checkpoint.closed, *transcript.open]
        tail.closed_count, tail.trimmed_count = len(checkpoint.closed), checkpoint.passed
        tail.stable_count = tail.closed_count + transcript.stable_words
        return tail

    def create_checkpoint(self, audio_position: int) -> Transcript.Checkpoint:
        closed = self.words[: self.closed_count]
        return Transcript.Checkpoint(
            input_after=audio_position, start_ms=self.start_ms, closed=closed, passed=self.trimmed_count
        )

    @property
    def end_ms(self) -> int:
        return self.start_ms + len(self._pcm) // BYTES_PER_MS

    @property
    def open_words(self) -> list[Word]:
        return self.words[self.closed_count :]

    @property
    def open_stable_count(self) -> int:
        return self.stable_count - self.closed_count

    @property
    def pause_ms(self) -> int:
        return (len(self._activity) - self._find_speech_end()) * FRAME_MS

    def measure_speech_ms(self, start_ms: int, end_ms: int | None = None) -> int:
        frames = self._activity[self._get_frame(start_ms) : None if end_ms is None else self._get_frame(end_ms)]
        return frames.count(VoiceActivity.CONFIDENT) * FRAME_MS

    def find_sentence_start_ms(self) -> int:
        """Return the time after the last end mark, other than one that the recogniser put where its audio ended."""
        words = self.words[self.trimmed_count :]
        if words and self._recognised_ms - words[-1].end_ms < sentences.PAUSE_AFTER_CONFIDENT_MARK_MS:
            del words[-1]
        return max([self.start_ms, *(word.end_ms for word in words if ends_sentence(word.text, None))])

    def find_last_pause_ms(self, start_ms: int, end_ms: int) -> int | None:
        frames = range(min(self._find_speech_end(), self._get_frame(end_ms)) - 1, self._get_frame(start_ms), -1)
        return next((self.start_ms + frame * FRAME_MS for frame in frames if not self._activity[frame]), None)

    def split_at(self, time_ms: int) -> Sentence:
        """Close the words that are stable or mostly before `time_ms`. The audio after both becomes a new utterance."""
        earlier_count = sum(word.start_ms + word.end_ms <= 2 * time_ms for word in self.words)
        self.words = self.words[: max(self.stable_count, earlier_count)]
        time_ms = max(time_ms, self.words[-1].end_ms if self.words else 0)
        frame_count = self._find_quietest_frame(time_ms, before=2, after=CUT_SEARCH_FRAMES) if self.words else 0
        sentence = self._close_all_words(max(frame_count, self._get_frame(time_ms) - 2 * bool(self.words)))
        self.context, self._recognised_ms, self.limit_ms = "", self.start_ms, 0
        return sentence

    def append_audio(self, pcm: bytes, activity: Sequence[VoiceActivity]) -> None:
        self._pcm += pcm
        self._activity += activity
        if not self.words:
            confident_frame = [*self._activity, VoiceActivity.CONFIDENT].index(VoiceActivity.CONFIDENT)
            frames = range(max(0, confident_frame - 2 * CONFIDENT_AFTER_FRAMES), confident_frame)
            onset_frame = next((frame for frame in frames if self._activity[frame]), confident_frame)
            self._trim_frames(onset_frame - MARGIN_FRAMES)

    def get_pending_speech(self, last: bool = False) -> bytes:
        """Return the audio to recognise, without trailing silence. It is empty if there is no new speech."""
        if self.limit_ms:
            return bytes(self._pcm[: self._get_frame(self.limit_ms) * FRAME_BYTES])
        if not self.words and VoiceActivity.CONFIDENT not in self._activity:
            return b""
        if self._count_recognised_frames() > self._find_speech_end() and not self._has_estimated_times:
            return b""  # Only silence is new.
        end = self._find_speech_end() + MARGIN_FRAMES
        if not last:  # Ending the audio at a short pause identifies the words before that pause.
            new_frames = range(min(end, len(self._activity)), self._count_recognised_frames(), -1)
            end = next(filter(self._ends_at_short_pause, new_frames), end)
        pcm = self._pcm[: end * FRAME_BYTES]
        return bytes(pcm) if self.start_ms + len(pcm) // BYTES_PER_MS > self._recognised_ms else b""

    def apply_hypothesis(
        self, words: Sequence[Word], speech: bytes, has_estimated_times: bool = False, is_end_confident: bool = False
    ) -> None:
        """`words` start with the stable words that are not trimmed. The last may be truncated, so it is not stable."""
        if words:  # An aligner may assign the leading silence to the first word.
            onset_frame = next((frame for frame, activity in enumerate(self._activity) if activity), 0)
            onset_ms = min(self.start_ms + onset_frame * FRAME_MS, words[0].end_ms)
            words[0].start_ms = max(words[0].start_ms, onset_ms)
        words = [*self.words[: self.trimmed_count], *words]
        if not has_estimated_times and not self.limit_ms:
            words = self._truncate_at_omission(words)
        for previous, word in zip(self.words[self.stable_count :], words[self.stable_count : -1], strict=False):
            is_recent = word.end_ms > self.end_ms - UNCERTAIN_WORD_DELAY_MS
            if word.text != previous.text or (word.doubt > MAX_UNCERTAINTY and is_recent):
                break
            self.stable_count += 1
        self.words, self._has_estimated_times, self._is_end_confident = words, has_estimated_times, is_end_confident
        self._recognised_ms = self.start_ms + len(speech) // BYTES_PER_MS

    def close_sentences(self, last: bool) -> list[Sentence]:
        """Return the sentences that have ended, and trim the audio that is no longer needed.

        With estimated word times a cut between words would duplicate or lose words, so sentences end only at pauses.
        """
        if self.limit_ms:
            return [sentence for sentence in [self.split_at(self.limit_ms)] if sentence.words]
        closed = []
        if not self._has_estimated_times:
            while word_count := self._find_sentence_end():
                closed.append(Sentence(words=self.open_words[:word_count]))
                self.closed_count += word_count
            self._trim_stable_words()
        if self._ends_at_short_pause(frame_count := self._count_recognised_frames()):
            closed.append(self._close_all_words(frame_count))
        is_full = self.end_ms - self.start_ms >= MAX_TAIL_MS
        is_final = last or is_full or sentences.ends_at_pause(self.words, self.pause_ms, self._is_end_confident)
        ends_in_noise = self.words and self._recognised_ms - self.words[-1].end_ms >= sentences.PAUSE_MS
        if self._omission_end_ms:
            closed.append(self.split_at(self.words[-1].end_ms if self.words else self.start_ms))
            self.limit_ms, self._omission_end_ms = self._omission_end_ms, 0
        elif ends_in_noise or self._has_uncovered_speech(is_final):
            closed.append(self.split_at(self.words[-1].end_ms))
        elif is_final:
            closed.append(self._close_all_words(self._find_speech_end()))
        return [sentence for sentence in closed if sentence.words]

    def find_gap(self, last: bool) -> Gap | None:
        """Return speech that gave no words and will not be recognised again, and trim it."""
        if self.words or self._omission_end_ms or self.measure_speech_ms(0, self._recognised_ms) < MIN_GAP_MS:
            return None
        end_ms = self.limit_ms or self.start_ms + self._find_speech_end() * FRAME_MS
        if not last and not self.limit_ms and self.pause_ms < sentences.PAUSE_MS:
            if end_ms - self.start_ms < MAX_WORDLESS_MS:
                return None
            end_ms -= UNCOVERED_MS
        gap = Gap(start_ms=self.start_ms, end_ms=end_ms, reason="unrecognised")
        self.split_at(end_ms)
        return gap

    def _truncate_at_omission(self, words: list[Word]) -> list[Word]:
        """Drop the words after speech that the recogniser skipped, so that it is uncovered."""
        for index in range(max(self.trimmed_count, self.stable_count - 1), len(words)):
            word = words[index]
            max_ms = MAX_WORD_MS + MAX_WORD_MS_PER_CHARACTER * (len(word.text) + 5 * sum(map(str.isdigit, word.text)))
            if (speech_ms := self.measure_speech_ms(word.start_ms, word.end_ms)) > max_ms:
                if index >= max(1, self.stable_count) and ends_sentence(words[index - 1].text, None):
                    return words[:index]
                if ends_sentence(word.text, None):
                    word.end_ms = word.start_ms + max_ms // 3
                    return words[: index + 1]
                if index >= self.stable_count and speech_ms > max_ms + MIN_GAP_MS:
                    self._omission_end_ms = word.end_ms - max_ms // 4
                    return words[:index]
        return words

    def _has_uncovered_speech(self, is_final: bool) -> bool:
        if not self.words or self._has_estimated_times:
            return False
        limit_ms = UNCOVERED_AFTER_MARK_MS if ends_sentence(self.words[-1].text, None) else UNCOVERED_MS
        uncovered_ms = self.measure_speech_ms(self.words[-1].end_ms, self._recognised_ms)
        return uncovered_ms >= (UNCOVERED_AT_END_MS if is_final else limit_ms)

    def _get_frame(self, time_ms: int) -> int:
        return max(0, time_ms - self.start_ms) // FRAME_MS

    def _find_sentence_end(self) -> int | None:
        if not (words := self.open_words):
            return None
        end = sentences.find_first_sentence_end(words, self.open_stable_count)
        duration_ms = words[-1].end_ms - words[0].start_ms
        return end or sentences.find_forced_sentence_end(words, self.open_stable_count, duration_ms)

    def _close_all_words(self, frame_count: int) -> Sentence:
        sentence = Sentence(words=self.open_words)
        self._move_to_context(len(self.words))
        self.stable_count = self.trimmed_count = self.closed_count = 0
        self._trim_frames(frame_count)
        return sentence

    def _trim_stable_words(self) -> None:
        count = self.trimmed_count if self._window_ms else self.closed_count
        while self._window_ms and count < self.stable_count - OVERLAP_WORDS:
            if self.end_ms - self.words[count].start_ms <= self._window_ms:
                break
            count += 1
        if self.trimmed_count < count < len(self.words):
            self._trim_frames(self._find_quietest_frame(self.words[count].start_ms))
            self._move_to_context(removed_count := min(count, self.closed_count))
            self.trimmed_count = count - removed_count
            self.stable_count -= removed_count
            self.closed_count -= removed_count

    def _move_to_context(self, word_count: int) -> None:
        self.context = (self.context + "".join(word.text for word in self.words[:word_count]))[-MAX_CONTEXT_LENGTH:]
        del self.words[:word_count]

    def _count_recognised_frames(self) -> int:
        return self._get_frame(self._recognised_ms)

    def _ends_at_short_pause(self, frame: int) -> bool:
        is_overlong = self._has_estimated_times and frame * FRAME_MS >= sentences.SOFT_MAX_SENTENCE_MS
        return is_overlong and not any(self._activity[frame - SHORT_PAUSE_FRAMES : frame])

    def _find_speech_end(self) -> int:
        """Return the index of the frame after the last speech frame."""
        return next((end for end in range(len(self._activity), 0, -1) if self._activity[end - 1]), 0)

    def _find_quietest_frame(self, near_ms: int, before: int = CUT_SEARCH_FRAMES, after: int = 3) -> int:
        centre = min((near_ms - self.start_ms) // FRAME_MS, len(self._activity) - 1)
        start, end = max(0, centre - before), min(len(self._activity), centre + after + 1)
        if end <= start:
            return 0
        samples = decode_pcm(bytes(self._pcm[start * FRAME_BYTES : end * FRAME_BYTES]))
        return start + int(np.square(samples.reshape(end - start, -1)).sum(1).argmin())

    def _trim_frames(self, frame_count: int) -> None:
        if (frame_count := min(frame_count, len(self._activity))) > 0:
            del self._pcm[: frame_count * FRAME_BYTES], self._activity[:frame_count]
            self.start_ms += frame_count * FRAME_MS
