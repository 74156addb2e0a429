"""Translate with the Python client: python_client.py 127.0.0.1:50051 talk.wav (16 kHz mono, 16-bit)"""

import asyncio
import sys
import wave

from livesub.client import Client, Session


async def main(address: str, path: str) -> None:
    with wave.open(path) as wav:
        pcm = wav.readframes(wav.getnframes())
    async with Client(address) as client:
        async for commit in client.translate(pcm, Session(target_langs=["de"])):
            print(commit.text, end="", flush=True)
    print()


asyncio.run(main(*sys.argv[1:]))
