"""Streaming conversion of mono s16le audio to 16 kHz. The output does not depend on the chunk boundaries."""

import av
import numpy as np

from livesub.errors import UsageError
from livesub.messages.audio import SAMPLE_RATE

MIN_RATE, MAX_RATE = 8000, 192_000


class Resampler:
    """Resamples one stream: call `push_pcm` for each chunk, then `flush_pcm`. 16 kHz input is unchanged."""

    def __init__(self, rate: int) -> None:
        if not MIN_RATE <= rate <= MAX_RATE:
            raise UsageError(f"the sample rate must be from {MIN_RATE} to {MAX_RATE} Hz")
        self.rate, self._odd_byte = rate, b""
        self._resampler = av.AudioResampler(format="s16", layout="mono", rate=SAMPLE_RATE)

    def push_pcm(self, pcm: bytes) -> bytes:
        pcm = self._odd_byte + pcm
        samples = np.frombuffer(pcm, "<i2", len(pcm) // 2)
        self._odd_byte = pcm[samples.nbytes :]
        if not samples.size:
            return b""
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = self.rate
        return self._resample_frame(frame)

    def flush_pcm(self) -> bytes:
        return self._resample_frame(None)

    def _resample_frame(self, frame: av.AudioFrame | None) -> bytes:
        return b"".join(output.to_ndarray().tobytes() for output in self._resampler.resample(frame))
