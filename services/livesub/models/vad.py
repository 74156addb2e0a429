"""Voice activity detection with Silero VAD."""

import enum
import functools
from collections.abc import Callable
from importlib.metadata import distribution
from typing import Any

import numpy as np
import onnxruntime

from livesub.messages.audio import Samples

FRAME_MS = 32
_FRAME_SAMPLES, _CONTEXT_SAMPLES = 512, 64
_ONSET_PROBABILITY, _OFFSET_PROBABILITY = 0.5, 0.35
# Music and knocks can be classified as speech, but only briefly and with lower probability.
_CONFIDENT_PROBABILITY, CONFIDENT_AFTER_FRAMES = 0.98, 20
# The model misses very quiet speech, so the audio is amplified towards this peak.
_TARGET_PEAK, _MAX_GAIN, _PEAK_DECAY = 0.25, 30, 0.995


class VoiceActivity(enum.IntEnum):
    NONE = 0
    LIKELY = 1
    CONFIDENT = 2


type VoiceDetector = Callable[[Samples], list[VoiceActivity]]


@functools.cache
def _load_model() -> Any:
    # Importing silero_vad would change torch's thread count for the whole process.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class VoiceActivityDetector:
    """The detector state of one stream."""

    def __init__(self) -> None:
        self._buffer = np.zeros(_CONTEXT_SAMPLES, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)
        self._run_length = 0  # Consecutive speech frames.
        self._peak = 0.0

    def __call__(self, samples: Samples) -> list[VoiceActivity]:
        """Classify each frame that `samples` complete."""
        audio = np.concatenate([self._buffer, samples])
        frame_count = (len(audio) - _CONTEXT_SAMPLES) // _FRAME_SAMPLES
        self._buffer = audio[frame_count * _FRAME_SAMPLES :]
        if not frame_count:
            return []
        frames = np.lib.stride_tricks.sliding_window_view(audio, _CONTEXT_SAMPLES + _FRAME_SAMPLES)[::_FRAME_SAMPLES]
        self._peak = max(self._peak * _PEAK_DECAY**frame_count, float(np.abs(frames).max()))
        gain = max(1.0, _TARGET_PEAK / max(self._peak, _TARGET_PEAK / _MAX_GAIN))
        inputs = {"input": frames * np.float32(gain), "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = _load_model().run(["speech_probs", "hn", "cn"], inputs)
        return [self._classify_frame(probability) for probability in probabilities.ravel().tolist()]

    def _classify_frame(self, probability: float) -> VoiceActivity:
        threshold = _OFFSET_PROBABILITY if self._run_length else _ONSET_PROBABILITY
        self._run_length = self._run_length + 1 if probability >= threshold else 0
        if probability >= _CONFIDENT_PROBABILITY or self._run_length >= CONFIDENT_AFTER_FRAMES:
            return VoiceActivity.CONFIDENT
        return VoiceActivity.LIKELY if self._run_length else VoiceActivity.NONE
