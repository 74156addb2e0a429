"""Batched Whisper against one request at a time, on real weights."""

import asyncio
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from livesub.asr.recogniser import Utterance
from livesub.asr.whisper import WhisperRecogniser
from livesub.messages.attention_slices import unpack_attention
from livesub.models.hardware_config import HardwareConfig

pytestmark = pytest.mark.slow


async def test_a_batch_gives_each_request_the_hypothesis_that_it_gets_alone(clip):
    directory = Path(snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    recogniser, resampler = (
        WhisperRecogniser("tiny", directory, HardwareConfig()),
        av.AudioResampler("flt", "mono", 16000),
    )
    with av.open(clip) as container:
        frames = [part for frame in container.decode(audio=0) for part in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    first = Utterance(samples[:70_000], "en", live=True)
    words = (await recogniser.transcribe_utterance(first)).words
    utterances = [
        first,
        replace(first, stable="".join(words[:3]), hint="".join(words[3:5]) + " banana"),
        Utterance(samples[:25_000], "en", hint="".join(words), live=True),
        Utterance(samples[70_000:120_000], "en", context="".join(words), live=True),
    ]
    expected_hypotheses = [await recogniser.transcribe_utterance(utterance) for utterance in utterances]
    recogniser.batches_live_requests, batch_sizes = True, []
    encoder_layer = recogniser.model.get_encoder().layers[0]
    with encoder_layer.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        hypotheses = await asyncio.gather(*map(recogniser.transcribe_utterance, utterances))
    assert batch_sizes == [4]
    for actual, expected in zip(hypotheses, expected_hypotheses, strict=True):
        assert actual.words and (actual.words, actual.row_words) == (expected.words, expected.row_words)
        np.testing.assert_allclose(actual.uncertainties, expected.uncertainties, atol=1e-3)
        np.testing.assert_allclose(unpack_attention(actual.attention), unpack_attention(expected.attention), atol=1e-3)
