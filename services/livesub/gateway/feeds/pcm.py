"""Converts decoded frames of any format to timestamped chunks of 16 kHz mono s16le. No I/O."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from livesub.messages.audio import SAMPLE_RATE
from livesub.models.vad import FRAME_MS, VoiceActivityDetector

_MIX_TIME_CONSTANT_S = 0.3
_MIN_POLARITY_CORRELATION = 0.4
_CENTRE_HOLD_MS = 400

type Floats = NDArray[np.float64]


class PcmChunk(NamedTuple):
    pcm: bytes  # At most one second.
    timestamp_s: float | None = None  # On the media's clock. None: contiguous with the previous chunk.

    @property
    def duration_s(self) -> float:
        return len(self.pcm) / 2 / SAMPLE_RATE


def convert_frames(frames: Iterable[av.AudioFrame], channel: int | None) -> Iterator[PcmChunk]:
    """Extract the 1-based `channel`, or downmix if it is None. A format change resets the resampler and the mixer."""
    for _, group in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        mixer = _AdaptiveDownmixer()
        for frame, timestamp_s in _resample_frames(group):
            channel_names = [entry.name for entry in frame.layout.channels]
            samples = frame.to_ndarray().reshape(-1, len(channel_names)).astype(np.float64)
            samples = np.nan_to_num(samples, posinf=0.0, neginf=0.0)
            mono = samples[:, channel - 1] if channel else mixer.mix_channels(samples, channel_names)
            pcm = np.clip(np.rint(mono * 32768), -32768, 32767).astype("<i2")
            for start in range(0, len(pcm), SAMPLE_RATE):
                yield PcmChunk(pcm[start : start + SAMPLE_RATE].tobytes(), None if start else timestamp_s)


def _resample_frames(frames: Iterable[av.AudioFrame]) -> Iterator[tuple[av.AudioFrame, float | None]]:
    resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
    for frame in frames:
        timestamp_s: float | None = frame.time
        frame.pts = None  # `TimestampSynchronizer` handles gaps, so the resampler must not.
        for resampled in resampler.resample(frame):
            yield resampled, timestamp_s
            timestamp_s = None
    for resampled in resampler.resample(None):
        yield resampled, None


class _CentreSelector:
    """Prefers the centre channel from when it has speech until only the other channels have."""

    def __init__(self) -> None:
        self._detect_centre, self._detect_others = VoiceActivityDetector(), VoiceActivityDetector()
        self._is_preferred, self._silent_frame_count = False, 0

    def prefers_centre(self, centre: Floats, others: Floats) -> bool:
        activities = self._detect_centre(centre.astype(np.float32)), self._detect_others(others.astype(np.float32))
        for in_centre, in_others in zip(*activities, strict=True):
            self._silent_frame_count = 0 if in_centre else self._silent_frame_count + 1
            if in_centre or (in_others and self._silent_frame_count * FRAME_MS > _CENTRE_HOLD_MS):
                self._is_preferred = bool(in_centre)
        return self._is_preferred


class _AdaptiveDownmixer:
    """Inverts channels of reversed polarity, and preserves the level of the loudest channel.

    A fixed average would cancel speech if one channel is reversed, and attenuate it if only one channel carries it.
    Speech in a centre channel is taken alone, since the others carry music and noise.
    """

    def __init__(self) -> None:
        self._covariance: Floats | float = 0.0
        self._signs: Floats | None = None
        self._weights: Floats | None = None
        self._centre_selector = _CentreSelector()

    def mix_channels(self, samples: Floats, channel_names: list[str]) -> Floats:
        if len(channel_names) == 1 or not len(samples):
            return samples[:, 0]
        gains = np.array([{"FC": 1.0, "LFE": 0.0, "LFE2": 0.0}.get(name, 0.7) for name in channel_names])
        weights = self._estimate_weights(samples * (gains > 0), gains)
        if "FC" in channel_names:
            is_centre = np.array(channel_names) == "FC"
            if self._centre_selector.prefers_centre(samples @ is_centre, samples @ (weights * ~is_centre)):
                weights = is_centre * np.sign(weights[is_centre].sum() or 1.0)
        previous_weights = weights if self._weights is None else self._weights
        self._weights = weights
        # Interpolate the weights, because a step would be audible as a click.
        return np.asarray((samples * np.linspace(previous_weights, weights, len(samples))).sum(axis=1))

    def _estimate_weights(self, samples: Floats, gains: Floats) -> Floats:
        decay = math.exp(-len(samples) / SAMPLE_RATE / _MIX_TIME_CONSTANT_S)
        self._covariance = covariance = decay * self._covariance + samples.T @ samples
        levels = np.sqrt(np.diag(covariance)) + 1e-9
        loudest = int(levels.argmax())
        correlation = covariance[loudest] / (levels * levels[loudest])
        signs = np.ones(len(gains)) if self._signs is None else self._signs
        is_correlated = np.abs(correlation) > _MIN_POLARITY_CORRELATION
        self._signs = np.where(is_correlated, np.sign(correlation) * signs[loudest], signs)
        return np.asarray(self._signs * gains * levels[loudest] / (gains @ levels))
