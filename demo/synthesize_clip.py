"""Synthesize script.txt into clip.opus with Piper's en_US-ljspeech-medium, a public-domain voice.

Piper is not a dependency of livesub, so run this in a separate environment:

    pip install piper-tts huggingface-hub av
    python demo/synthesize_clip.py

Piper samples its prosody, so each run gives a slightly different clip.
"""

from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from piper import PiperVoice, SynthesisConfig

DEMO_DIRECTORY = Path(__file__).parent
REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PAUSE_S = 0.5
BIT_RATE = 32_000


def synthesize_speech(voice: PiperVoice, text: str) -> NDArray[np.int16]:
    """Synthesize `text` with a pause after each sentence."""
    pause = np.zeros(int(PAUSE_S * voice.config.sample_rate), np.int16)
    sentences = voice.synthesize(text, SynthesisConfig(volume=0.8))
    return np.concatenate([part for sentence in sentences for part in (sentence.audio_int16_array, pause)])


def write_opus(path: Path, samples: NDArray[np.int16], rate: int) -> None:
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = rate
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=24_000, layout="mono")
        stream.bit_rate = BIT_RATE
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def main() -> None:
    voice = PiperVoice.load(hf_hub_download(REPOSITORY, VOICE), hf_hub_download(REPOSITORY, f"{VOICE}.json"))
    text = " ".join((DEMO_DIRECTORY / "script.txt").read_text(encoding="utf-8").split())
    write_opus(DEMO_DIRECTORY / "clip.opus", synthesize_speech(voice, text), voice.config.sample_rate)


if __name__ == "__main__":
    main()
