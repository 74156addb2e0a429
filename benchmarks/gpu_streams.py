"""Live streams through Qwen3-ASR, its aligner and Gemma-4 E4B on one GPU, at full size with random weights.

Every pass is computed, but its predictions are replaced by those of a real session (`record_trace.py`), which
determines audio lengths, token counts and hint acceptance. The bus, the VAD and the policy are not included.
"""

import argparse
import asyncio
import gc
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import full_size_models
from benchmarks.common import format_percentiles
from benchmarks.full_size_models import GEMMA_HEADS, GEMMA_PENALTY, HARDWARE
from benchmarks.gpu_step import start_translator
from livesub.aligner.qwen import QwenAligner
from livesub.asr import qwen
from livesub.asr.recogniser import Utterance
from livesub.messages.attention_slices import pack_attention
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.decoding_state import AttentionWeights, DecodingState
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from tests.support import tiny_qwen

CHUNK_S = 0.85
PROMPT_PREFIX, PROMPT_SUFFIX, STOP_TOKEN = list(range(40_000, 40_080)), list(range(41_000, 41_005)), 41_005
NOISE = np.random.default_rng(0).normal(0, 0.05, 30 * 16_000).astype(np.float32)
SCRIPT: ContextVar[list[int]] = ContextVar("SCRIPT")  # The output of the next `ScriptedState` that is created.


class ScriptedState(DecodingState):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._script = [*SCRIPT.get(), min(self.stop_tokens)]

    def accept_tokens(
        self, predictions: Sequence[int], log_probs: Sequence[float], attention: AttentionWeights | None
    ) -> None:
        super().accept_tokens(self._script[len(self.output) :][: len(predictions)], log_probs, attention)


class NumberTokenizer:
    """Replaces the speech models' tokenizer. Each recorded token is one word: its id."""

    def encode(self, text: str) -> list[int]:
        return [1000 + int(word) for word in text.split()]

    def decode(self, tokens: Sequence[int]) -> str:
        return format_tokens([token - 1000 for token in tokens])

    def append_token_texts(self, texts: list[str], tokens: Sequence[int]) -> None:
        texts += [self.decode([token]) for token in tokens[len(texts) :]]


def format_tokens(tokens: Sequence[int]) -> str:
    return "".join(f" {token}" for token in tokens)


class Pipeline:
    """With `is_baseline`, it follows the paper: no stable prefix, cache, hint or cancellation."""

    def __init__(self, recogniser: Any, aligner: Any, translator: CausalRunner, refresh_count: int | None) -> None:
        self.recogniser, self.aligner, self.translator = recogniser, aligner, translator
        self.refresh_count, self.is_baseline = refresh_count, False
        recogniser._text_tokenizer = recogniser._detokenizer = aligner._text_tokenizer = NumberTokenizer()
        qwen.DecodingState = ScriptedState

    async def process_chunk(self, stream: str, chunk: Any) -> None:
        if chunk["speech"]:
            await self._recognise_speech(stream, chunk["speech"])
        for draft in chunk["drafts"]:
            await self._generate_draft(stream, draft)

    async def _recognise_speech(self, stream: str, speech: Any) -> None:
        stable, hint, output = speech["stable"], speech["hint"], speech["output"]
        if self.is_baseline:
            stable, hint, output = [], [], stable + output
        SCRIPT.set([1000 + token for token in output])
        utterance = Utterance(
            NOISE[: speech["samples"]], "en", format_tokens(stable), format_tokens(hint), stream, True
        )
        if words := (await self.recogniser.transcribe_utterance(utterance)).words:
            await self.aligner.align_words(utterance.samples, "en", words, True)

    async def _generate_draft(self, stream: str, draft: Any) -> None:
        output, hint, prefix = draft["output"], draft["hint"], PROMPT_PREFIX
        if self.is_baseline:
            hint, prefix = [], [time.perf_counter_ns() % 10_000, *prefix[1:]]  # Matches no cached prefix.
            if not draft["stopped"]:
                untranslated_count = round(1.3 * len(draft["source"])) - len(draft["accepted"])
                output = list(range(100, 100 + min(16, max(len(output), untranslated_count))))
        SCRIPT.set(output)
        state = ScriptedState(
            prefix + draft["source"] + PROMPT_SUFFIX + draft["accepted"],
            max_new_tokens=200,
            stop_tokens=frozenset([STOP_TOKEN]),
            hint=hint,
            repetition_penalty=GEMMA_PENALTY,
            heads=GEMMA_HEADS,
            source_span=slice(len(prefix), len(prefix) + len(draft["source"])),
            stream=stream,
            batchable=True,
            refresh_count=self.refresh_count if draft["accepted"] else None,
        )
        async with aclosing(self.translator.run_decoding(state)) as passes:
            async for _ in passes:
                pack_attention(state.attention_rows).SerializeToString()
                if not draft["stopped"] and len(state.output) >= len(output):
                    break


async def run_streams(
    process_chunk: Callable[[str, Any], Awaitable[None]], trace: list[Any], stream_count: int, chunk_count: int
) -> list[float]:
    """Return the milliseconds from each chunk's arrival to its completion. None is skipped, so a backlog adds up."""

    async def run_stream(number: int) -> list[float]:
        latencies = []
        for index in range(chunk_count):
            arrival = start + (index + number / stream_count) * CHUNK_S
            await asyncio.sleep(arrival - time.perf_counter())
            await process_chunk(str(number), trace[(number * 37 + index) % len(trace)])
            latencies.append((time.perf_counter() - arrival) * 1000)
        return latencies[2:]  # The first two fill the caches.

    start = time.perf_counter()
    return [ms for latencies in await asyncio.gather(*map(run_stream, range(stream_count))) for ms in latencies]


async def start_pipeline(max_slots: int, refresh_count: int | None) -> Pipeline:
    times = [psutil.Process().create_time(), time.time()]
    gemma = full_size_models.build_gemma(PACKED_ATTENTION)
    speech_models = full_size_models.build_qwen_recogniser(), full_size_models.build_qwen_aligner()
    times.append(time.time())
    translator, tokenizer = await start_translator(gemma, max_slots), tiny_qwen.build_tokenizer()
    recogniser_model, aligner_model = map(HARDWARE.prepare_model, speech_models)
    recogniser = qwen.QwenRecogniser("asr", recogniser_model, tokenizer, HARDWARE.create_executor("asr"), max_slots)
    aligner = QwenAligner("aligner", aligner_model, tokenizer, HARDWARE.create_executor("aligner"))
    phases = np.diff([*times, time.time()])
    print("start: {:.1f} s; imports {:.1f}, random weights {:.1f}, engines {:.1f}".format(phases.sum(), *phases))
    return Pipeline(recogniser, aligner, translator, refresh_count)


def format_memory() -> str:
    return f"{torch.cuda.memory_reserved() / 2**30:.1f} GiB reserved"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 100, 200, 300, 400, 500])
    parser.add_argument("--chunks", type=int, default=20, help="per stream")
    parser.add_argument("--keep-target-cache", action="store_true", help="as the setting keep_target_cache does")
    arguments = parser.parse_args()
    trace = json.loads(arguments.trace.read_bytes())
    pipeline = await start_pipeline(max(arguments.streams), 4 if arguments.keep_target_cache else None)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {format_memory()}")
    await run_streams(pipeline.process_chunk, trace, 20, 3)
    gc.freeze()
    for pipeline.is_baseline, name in ((True, "the paper's method on the same kernels"), (False, "livesub")):
        start = time.perf_counter()
        for chunk in trace[:40]:
            await pipeline.process_chunk("single", chunk)
        print(f"{name}, one request at a time: {(time.perf_counter() - start) / 40 * 1000:.0f} ms per chunk")
    for stream_count in arguments.streams:
        latencies = await run_streams(pipeline.process_chunk, trace, stream_count, arguments.chunks)
        print(f"{stream_count} streams: {format_percentiles(latencies)}; {format_memory()}")
        if np.percentile(latencies, 95) > CHUNK_S * 1000:
            break


if __name__ == "__main__":
    asyncio.run(main())
