"""CPU time of WhisperLiveKit's recognition against livesub's recognition and translation, both on Whisper small."""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import CLIP, ROOT, create_parser
from livesub import Livesub
from livesub.evaluation.dataset import Dataset
from livesub.evaluation.word_error import compute_word_error_rate
from livesub.gateway.feeds.audio_decoder import AudioDecoder
from livesub.models import hub
from livesub.models.catalogue import SpeechEntry

WHISPER = "openai/whisper-small"


def run_whisperlivekit(recordings: list[Path], threads: int) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        pcm_paths = [Path(directory, recording.name) for recording in recordings]
        for recording, path in zip(recordings, pcm_paths, strict=True):
            path.write_bytes(b"".join(AudioDecoder(str(recording))))
        command = [
            ROOT / ".venv-qwen-asr/bin/python",
            ROOT / "benchmarks/whisperlivekit_driver.py",
            hub.fetch_model(SpeechEntry(name=WHISPER)),
        ]
        env = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return json.loads(subprocess.check_output([*command, str(threads), *pcm_paths], env=env).splitlines()[-1])


async def run_livesub(recordings: list[Path]) -> Any:
    async with Livesub(to="de,en", asr_model=WHISPER) as livesub:
        async for _ in livesub.translate(CLIP):
            break
        text, wall_start, cpu_start = "", time.perf_counter(), time.process_time()
        for recording in recordings:
            text += "".join([commit.text async for commit in livesub.translate(recording) if commit.lang == "en"]) + " "
        return {"text": text, "wall_s": time.perf_counter() - wall_start, "cpu_s": time.process_time() - cpu_start}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--talks", default="1", help="by position; WhisperLiveKit is slower than real time")
    parser.add_argument("--baseline-threads", type=int, default=1, help="more threads use more CPU time")
    arguments = parser.parse_args()
    dataset = Dataset(arguments.data, arguments.talks)
    recordings = [dataset.get_audio_path(recording) for recording in dataset.recordings]
    reference = " ".join(dataset.read_reference("en"))
    results = {
        "WhisperLiveKit": run_whisperlivekit(recordings, arguments.baseline_threads),
        "livesub": asyncio.run(run_livesub(recordings)),
    }
    for name, result in results.items():
        error_rate = compute_word_error_rate((reference, result["text"]))
        print(f"{name}: {result['cpu_s']:.1f} CPU s, {result['wall_s']:.1f} s, word error {error_rate:.1f}%")
    print(f"{results['WhisperLiveKit']['cpu_s'] / results['livesub']['cpu_s']:.1f} times less CPU time")


if __name__ == "__main__":
    main()
