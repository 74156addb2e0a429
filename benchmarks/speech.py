"""Real weights, end to end: start-up, real-time factor, and the lag of several live sessions at once.

It accepts livesub's settings, so `--engine vllm --streams 100` measures a GPU with the real models.
"""

import asyncio
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.common import CLIP, create_parser, format_percentiles, list_recordings
from livesub import Livesub
from livesub.gateway.feeds.audio_decoder import AudioDecoder

COMMAND = [sys.executable, "-m", "livesub"]


def time_first_line(*arguments: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        assert process.stdout.readline()
        elapsed = time.perf_counter() - start
        process.terminate()
    return elapsed


def measure_startup() -> None:
    print(f"--help: {min(time_first_line('--help') for _ in range(3)):.2f} s")
    first_commit_s = min(time_first_line("translate", str(CLIP), "--to", "de", "--format", "jsonl") for _ in range(2))
    print(f"warm start to first commit: {first_commit_s:.1f} s")


async def collect_lags_ms(livesub: Livesub, recording: Path, realtime: bool = False) -> list[int]:
    return [commit.wall_ms - commit.audio_ms async for commit in livesub.translate(recording, realtime=realtime)]


def get_duration_s(recording: Path) -> float:
    with AudioDecoder(str(recording)) as decoder:
        return sum(map(len, decoder)) / 32_000


async def measure_sessions(recordings: list[Path], streams: int, **settings: Any) -> None:
    async with Livesub(**settings) as livesub:
        await collect_lags_ms(livesub, CLIP)
        audio_s, wall_s, cpu_s = sum(map(get_duration_s, recordings)), time.perf_counter(), time.process_time()
        for recording in recordings:
            await collect_lags_ms(livesub, recording)
        wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
        print(f"real-time factor {wall_s / audio_s:.3f}; {cpu_s / audio_s:.3f} CPU seconds a second of audio")
        for stream_count in sorted({1, streams}):
            live_recordings = itertools.islice(itertools.cycle(recordings), stream_count)
            results = await asyncio.gather(
                *(collect_lags_ms(livesub, recording, realtime=True) for recording in live_recordings)
            )
            print(f"{stream_count} live, from audio to commit: {format_percentiles(itertools.chain(*results))}")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--streams", type=int, default=2)
    for name, default in [("--to", "de"), ("--engine", None), ("--asr-model", None), ("--mt-model", None)]:
        parser.add_argument(name, default=default)
    arguments = vars(parser.parse_args())
    recordings = list_recordings(arguments.pop("data"))
    measure_startup()
    asyncio.run(measure_sessions(recordings, **arguments))
