"""Clients that translate PCM into German with the `openai` package."""

import base64

import av
import numpy as np
from openai import AsyncOpenAI

from tests.support.audio_files import encode_wav


def create_openai_client(server, **options):
    return AsyncOpenAI(base_url=f"http://{server.http_address}/v1", api_key="unused", max_retries=0, **options)


def resample_to_24_khz(pcm):
    frame = av.AudioFrame.from_ndarray(np.frombuffer(pcm, "<i2")[None], format="s16", layout="mono")
    frame.sample_rate, resampler = 16_000, av.AudioResampler(rate=24_000)
    return b"".join(output.to_ndarray().tobytes() for output in resampler.resample(frame) + resampler.resample(None))


async def append_audio(connection, pcm):
    pcm = resample_to_24_khz(pcm)
    for offset in range(0, len(pcm), 9600):
        await connection.session.input_audio_buffer.append(audio=base64.b64encode(pcm[offset : offset + 9600]).decode())


def join_deltas(events, side="output"):
    return "".join(event.delta for event in events if event.type == f"session.{side}_transcript.delta")


async def translate_via_openai_file(server, pcm):
    async with create_openai_client(server, default_query={"target_language": "de"}) as openai:
        return (await openai.audio.translations.create(file=("a.wav", encode_wav(pcm)), model="livesub")).text


async def translate_via_openai_realtime(server, pcm):
    """The protocol uses 24 kHz, so the server's samples differ slightly from `pcm` after two resamplings."""
    async with (
        create_openai_client(server) as openai,
        openai.realtime.translations.connect(model="livesub") as connection,
    ):
        await connection.session.update(session={"audio": {"output": {"language": "de"}}})
        await append_audio(connection, pcm)
        await connection.session.close()
        return join_deltas([event async for event in connection])
