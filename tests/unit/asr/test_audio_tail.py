"""Word stability and sentence ends in the audio tail."""

import pytest

from livesub.asr.audio_tail import FRAME_BYTES, AudioTail
from livesub.models.vad import FRAME_MS, VoiceActivity
from livesub.v1.messages_pb2 import Word


def build_words(*uncertainties, end_mark=""):
    words = [
        Word(text=f" w{index}", start_ms=300 * index, end_ms=300 * index + 300, doubt=uncertainty)
        for index, uncertainty in enumerate(uncertainties)
    ]
    words[-1].text += end_mark
    return words


def run_step(tail, words, speech_ms, pause_ms=0, **options):
    activity = [VoiceActivity.CONFIDENT] * (speech_ms // FRAME_MS) + [VoiceActivity.NONE] * (pause_ms // FRAME_MS)
    tail.append_audio(bytes(len(activity) * FRAME_BYTES), activity)
    if speech := tail.get_pending_speech():
        tail.apply_hypothesis(words, speech, **options)
    return tail.close_sentences(last=False)


def test_low_confidence_word_becomes_stable_after_more_audio():
    tail, words, stable_counts = AudioTail(), build_words(0, 0.9, 0, 0), []
    for _ in range(3):
        run_step(tail, words, 960)
        stable_counts.append(tail.stable_count)
    assert stable_counts == [0, 1, 3]


@pytest.mark.parametrize("is_confident", [True, False])
def test_short_pause_ends_a_sentence_only_after_a_confident_end_mark(is_confident):
    closed = run_step(AudioTail(), build_words(0, 0, end_mark="."), 640, 320, is_end_confident=is_confident)
    assert len(closed) == is_confident


def test_audio_without_words_ends_the_sentence_and_stays_in_the_tail():
    tail = AudioTail()
    (sentence,) = run_step(tail, build_words(0, 0), 3200)
    assert len(sentence.words) == 2
    assert (tail.start_ms, tail.end_ms) == (512, 3200)
    assert not tail.context  # It may be what made the recogniser stop.
    assert len(tail.get_pending_speech()) == (3200 - 512) * 32


def test_additional_silence_is_not_recognised():
    tail = AudioTail()
    run_step(tail, build_words(0, 0), 640, 64)
    tail.append_audio(bytes(FRAME_BYTES * 9), [VoiceActivity.NONE] * 9)
    assert not tail.get_pending_speech()
