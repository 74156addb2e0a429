"""Conversions between audio files and 16 kHz mono s16le."""

import io
import wave

import numpy as np

from livesub.gateway.feeds.audio_decoder import AudioDecoder
from livesub.messages.audio import SAMPLE_RATE


def encode_wav(pcm):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(bytes(pcm))
    file.seek(0)
    return file


def decode_audio_file(path):
    with AudioDecoder(str(path)) as decoder:
        return np.frombuffer(b"".join(decoder), "<i2")
