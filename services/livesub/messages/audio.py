"""The internal audio format: 16 kHz mono PCM, signed 16-bit little-endian."""

import numpy as np
from numpy.typing import NDArray

from livesub.v1.messages_pb2 import AudioChunk

SAMPLE_RATE = 16000
BYTES_PER_MS = 32

type Samples = NDArray[np.float32]


def decode_pcm(pcm: bytes) -> Samples:
    return np.frombuffer(pcm, dtype="<i2").astype(np.float32) / np.float32(32768)


def get_chunk_end_ms(chunk: AudioChunk) -> int:
    return chunk.start_ms + len(chunk.pcm) // BYTES_PER_MS
