"""Word error and CPU time of streamed recognition, against the same Whisper model given each whole file."""

import asyncio
import time

import transformers

from benchmarks.common import create_parser
from livesub import Livesub
from livesub.evaluation.dataset import Dataset
from livesub.evaluation.word_error import compute_word_error_rate
from livesub.messages.audio import decode_pcm
from tests.support.audio_files import decode_audio_file


async def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--asr-model", default="openai/whisper-small")
    parser.add_argument("--runs", nargs="+", choices=["streamed", "whole"], default=["streamed", "whole"])
    arguments = parser.parse_args()
    dataset = Dataset(arguments.data)
    paths = [dataset.get_audio_path(recording) for recording in dataset.recordings]
    references = [" ".join(dataset.read_reference("en", [recording])) for recording in dataset.recordings]
    for name in arguments.runs:
        start = time.process_time()
        if name == "streamed":
            async with Livesub(asr_model=arguments.asr_model, to="en") as livesub:
                texts = ["".join([commit.text async for commit in livesub.translate(path)]) for path in paths]
        else:
            transcribe = transformers.pipeline("automatic-speech-recognition", arguments.asr_model, dtype="float32")
            options = {"return_timestamps": True, "generate_kwargs": {"language": "en", "num_beams": 1}}
            texts = [transcribe(decode_pcm(decode_audio_file(path).tobytes()), **options)["text"] for path in paths]
        error_rate = compute_word_error_rate(*zip(references, texts, strict=True))
        print(f"{name}: word error {error_rate:.1f}%, {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
