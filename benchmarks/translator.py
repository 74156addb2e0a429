"""A decoder-only translator's time per chunk on timed text: for one language, for several, and beside baselines."""

import asyncio
import math
import os
import subprocess
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import translator_driver
from benchmarks.common import create_parser
from benchmarks.translator_driver import time_translation
from livesub import Livesub
from livesub.app.service_container import ServiceContainer
from livesub.config.settings import Settings
from livesub.evaluation.dataset import Dataset
from livesub.v1.messages_pb2 import DraftRequest, Verdict

MODEL = "HuggingFaceTB/SmolLM3-3B"
CHUNK_MS = 850

type Drafts = list[tuple[list[int], int]]  # Each prompt, and the number of tokens that the policy needed.


def write_timed_text(arguments: Namespace, path: Path) -> int:
    """Write the talk's first sentences, and return the number of chunks that they span."""
    dataset = Dataset(arguments.data, arguments.talk)
    recording = dataset.recordings[0]
    last_segment = dataset.segments[recording.segment_indices[: arguments.sentences][-1]]
    end_ms = round((last_segment.offset + last_segment.duration) * 1000)
    words = [word for word in dataset.read_timed_words(recording, "en") if word.end_ms <= end_ms]
    path.write_text("".join(f"{word.start_ms / 1000}\t{word.end_ms / 1000}\t{word.text}\n" for word in words), "utf-8")
    return math.ceil((end_ms - words[0].start_ms) / CHUNK_MS)


async def time_livesub(langs: list[str], warm_up_path: str, path: str) -> tuple[dict[str, float], dict[str, Drafts]]:
    container, seconds, drafts = ServiceContainer(Settings.load(mt_model=MODEL)), {}, {}
    async with Livesub(container) as livesub:
        await time_translation(livesub, warm_up_path, langs[0])
        translator: Any = await container.draft_generators.get_model("en", langs[0])
        prepare_decoding, prompts = translator.prepare_decoding, []

        def record_prompt(request: DraftRequest) -> Any:
            prompt, decoding = prepare_decoding(request)
            prompts.append(prompt.tokens)
            return prompt, decoding

        def record_draft(lang: str, verdict: Verdict) -> None:
            drafts.setdefault(lang, []).append((prompts.pop(0), len(verdict.tokens)))

        translator.prepare_decoding = record_prompt
        for lang in langs:
            seconds[lang] = await time_translation(livesub, path, lang, on_verdict=record_draft)
        if len(langs) > 1:
            seconds[",".join(langs)] = await time_translation(livesub, path, ",".join(langs))
    return seconds, drafts


def time_llama_cpp(model_path: str, drafts: Drafts) -> float:
    """Decode as many tokens from the same prompts, on all cores. `generate` reuses the longest cached prefix."""
    from llama_cpp import Llama

    cores = os.process_cpu_count()
    model = Llama(model_path, n_ctx=1024, n_threads=cores, n_threads_batch=cores, verbose=False)
    next(model.generate([0]))
    start = time.perf_counter()
    for prompt, token_count in drafts:
        for _ in zip(range(max(1, token_count)), model.generate(prompt, temp=0), strict=False):
            pass
    return time.perf_counter() - start


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--to", default="it,zh,de", help="timed one at a time, then together")
    parser.add_argument("--talk", default="1")
    parser.add_argument("--sentences", type=int, default=10)
    parser.add_argument("--baseline-python", help="an interpreter that has another release of livesub")
    parser.add_argument("--baseline-to", default="it", help="the languages for which the baselines run")
    parser.add_argument("--gguf", nargs="+", default=[], help="the same model for llama-cpp-python")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (warm_up_path := Path(directory, "warm-up.tsv")).write_text("0\t1\tHello.\n")
        chunk_count = write_timed_text(arguments, path := Path(directory, "talk.tsv"))
        seconds, drafts = asyncio.run(time_livesub(arguments.to.split(","), str(warm_up_path), str(path)))
        for langs, elapsed_s in seconds.items():
            print(f"{langs}: {elapsed_s / chunk_count * 1000:.0f} ms for each of {chunk_count} chunks", flush=True)

        def print_baseline(name: str, lang: str, elapsed_s: float) -> None:
            ratio = elapsed_s / seconds[lang]
            print(f"{lang}, {name}: {elapsed_s / chunk_count * 1000:.0f} ms, {ratio:.2f} times as long", flush=True)

        for lang in arguments.baseline_to.split(","):
            if python := arguments.baseline_python:
                command = [python, "-I", translator_driver.__file__, MODEL, lang, warm_up_path, path]
                print_baseline(python, lang, float(subprocess.check_output(command)))
            for model_path in arguments.gguf:
                print_baseline(Path(model_path).name, lang, time_llama_cpp(model_path, drafts[lang]))


if __name__ == "__main__":
    main()
