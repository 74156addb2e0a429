"""Time per 850 ms chunk through each interface, client included, with scripted models."""

import gc
import time

import uvloop

from benchmarks.common import SCRIPTED_TEXT
from livesub.app.server import Server
from tests.support import openai_client, sidecar_client
from tests.support.interfaces import AUDIO_INTERFACES
from tests.support.scripted import create_scripted_container, synthesize_speech


async def main() -> None:
    minute_pcm = synthesize_speech(SCRIPTED_TEXT)
    inputs = {"10 seconds": minute_pcm[:320_000], "10 minutes": minute_pcm * 10}
    async with Server(create_scripted_container(tcp_port=0)) as server:
        for interface in [*AUDIO_INTERFACES, openai_client.translate_via_openai_realtime]:
            await interface(server, minute_pcm[:64_000])
            for name, pcm in inputs.items():
                start = time.perf_counter()
                await interface(server, pcm)
                chunk_s = (time.perf_counter() - start) / (len(pcm) / 27_200)
                print(f"{interface.__name__.removeprefix('translate_via_')}, {name}: {chunk_s * 1000:.1f} ms a chunk")
        for words in (SCRIPTED_TEXT.split()[:34], SCRIPTED_TEXT.split() * 10):
            start = time.perf_counter()
            await sidecar_client.translate_via_sidecar(server, " ".join(words))
            print(f"sidecar, {len(words)} words: {(time.perf_counter() - start) / len(words) * 1000:.1f} ms an update")


if __name__ == "__main__":
    gc.set_threshold(50_000)  # As the command line does.
    uvloop.run(main())
