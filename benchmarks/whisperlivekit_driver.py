"""Runs WhisperLiveKit's default policy on 850 ms chunks. `whisperlivekit_baseline.py` starts it."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ctranslate2.converters import TransformersConverter
from whisperlivekit.core import TranscriptionEngine, online_factory

CHUNK_SAMPLES = 13_600


def main(model_directory: str, threads: str, *pcm_files: str) -> None:
    torch.set_num_threads(int(threads))
    heads = json.loads(Path(model_directory, "generation_config.json").read_bytes())["alignment_heads"]
    with tempfile.TemporaryDirectory() as encoder_directory:
        copied_files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(model_directory, copy_files=copied_files).convert(encoder_directory, force=True)
        engine = TranscriptionEngine(
            lan="en",
            encoder_model_path=encoder_directory,
            decoder_model_path=model_directory,
            min_chunk_size=0.85,
            warmup_file="",
        )
    # A converted checkpoint loses the alignment heads that WhisperLiveKit's own download of this model has.
    mask = torch.zeros(engine.asr.shared_model.alignment_heads.shape, dtype=torch.bool)
    mask[tuple(zip(*heads, strict=True))] = True
    engine.asr.shared_model.alignment_heads = mask.to_sparse()

    text, wall_start, cpu_start = "", time.perf_counter(), time.process_time()
    for path in pcm_files:
        audio, online = (np.fromfile(path, "<i2").astype(np.float32) / 32768, online_factory(engine.args, engine.asr))
        for start in range(0, len(audio), CHUNK_SAMPLES):
            online.insert_audio_chunk(audio[start : start + CHUNK_SAMPLES], (start + CHUNK_SAMPLES) / 16_000)
            words, _ = online.process_iter(is_last=start + CHUNK_SAMPLES >= len(audio))
            text += "".join(word.text for word in words)
        text += " "
    print(
        json.dumps({"text": text, "wall_s": time.perf_counter() - wall_start, "cpu_s": time.process_time() - cpu_start})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
