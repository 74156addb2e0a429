"""Live streams through Whisper large-v3-turbo on a GPU, with and without batching, at full size with random weights.

As in `gpu_streams.py`, the predictions are those of a recorded session.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.common import format_percentiles
from benchmarks.full_size_models import HARDWARE, build_model
from benchmarks.gpu_streams import CHUNK_S, NOISE, SCRIPT, ScriptedState, run_streams
from livesub.asr import whisper
from livesub.asr.recogniser import Utterance
from livesub.models.decoding.decoding_state import DecodingState

TURBO_CONFIG = {
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_layers": 4,
    "decoder_attention_heads": 20,
    "decoder_ffn_dim": 5120,
    "num_mel_bins": 128,
}
TURBO_HEADS = [[2, 4], [2, 11], [3, 3], [3, 6], [3, 11], [3, 14]]


class ScriptedRecogniser(whisper.WhisperRecogniser):
    """An utterance's `stream` is its recorded entry, in JSON."""

    def create_state(self, utterance: Utterance) -> DecodingState:
        speech = json.loads(utterance.stream)
        SCRIPT.set(speech["stable"] + speech["output"])
        state = super().create_state(utterance)
        state.hint, state.forced_count = speech["stable"] + speech["hint"], len(speech["stable"])
        state.max_new_tokens = max(state.max_new_tokens, len(SCRIPT.get()))
        return state


def load_recogniser(tokenizer_name: str) -> ScriptedRecogniser:
    config = transformers.WhisperConfig.from_pretrained(tokenizer_name, **TURBO_CONFIG)
    model = build_model(transformers.WhisperForConditionalGeneration, config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(tokenizer_name, alignment_heads=TURBO_HEADS)
    with tempfile.TemporaryDirectory() as directory:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
        for component in (model, tokenizer, transformers.WhisperFeatureExtractor(TURBO_CONFIG["num_mel_bins"])):
            component.save_pretrained(directory)
        return ScriptedRecogniser("whisper", Path(directory), HARDWARE)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--tokenizer", default="openai/whisper-base", help="the checkpoint that recorded the trace")
    parser.add_argument("--streams", type=int, nargs="+", default=[10, 20, 50, 100, 150, 200])
    parser.add_argument("--chunks", type=int, default=10, help="per stream")
    arguments = parser.parse_args()
    trace, recogniser = json.loads(arguments.trace.read_bytes()), load_recogniser(arguments.tokenizer)
    whisper.DecodingState = ScriptedState

    async def process_chunk(_stream: str, chunk: Any) -> None:
        if speech := chunk["speech"]:
            utterance = Utterance(NOISE[: speech["samples"]], "en", stream=json.dumps(speech), live=True)
            await recogniser.transcribe_utterance(utterance)

    for recogniser.batches_live_requests, name in ((False, "unbatched"), (True, "batched")):
        await run_streams(process_chunk, trace, 10, 2)
        for stream_count in arguments.streams:
            latencies = await run_streams(process_chunk, trace, stream_count, arguments.chunks)
            print(f"{name}, {stream_count} streams: {format_percentiles(latencies)}")
            if np.percentile(latencies, 95) > CHUNK_S * 1000:
                break


if __name__ == "__main__":
    asyncio.run(main())
