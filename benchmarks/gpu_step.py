"""One stream of Gemma-4 E4B on a GPU: the time per token, against transformers' eager path and the memory bound."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.full_size_models import GEMMA_HEADS, GEMMA_PENALTY, HARDWARE, build_gemma, hash_words
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.mt_engine.self_check import compute_reference_output, run_self_check

PROMPT, OUTPUT_LENGTH, CONTEXT_LENGTH = list(range(1000, 1140)), 32, 1024


def measure_seconds(function: Callable[[], object], repeat_count: int) -> float:
    durations = []
    for _ in range(repeat_count + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[1:])


def measure_eager_ms(model: Any) -> float:
    prompt = torch.tensor([PROMPT], device="cuda")

    def time_generation(token_count: int) -> float:
        options = {"max_new_tokens": token_count, "min_new_tokens": token_count, "do_sample": False}
        return measure_seconds(lambda: model.generate(prompt, **options), 1)

    return (time_generation(17) - time_generation(1)) / 16 * 1000


def measure_memory_bound_ms(model: Any) -> float:
    """Return the time to read every weight matrix once, at the bandwidth of a device-to-device copy."""
    byte_count = sum(module.weight.nbytes for module in model.modules() if isinstance(module, torch.nn.Linear))
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    return byte_count / (2 * source.nbytes / measure_seconds(lambda: target.copy_(source), 3)) * 1000


async def measure_token_ms(runner: CausalRunner) -> float:
    """Return the median interval between tokens at the event loop, with attention capture and repetition penalty."""
    times = []
    for _ in range(3):
        options = {"heads": GEMMA_HEADS, "source_span": slice(100, 125), "repetition_penalty": GEMMA_PENALTY}
        state = DecodingState(PROMPT, OUTPUT_LENGTH, frozenset(), stream="single", **options)
        times += [time.perf_counter() async for _ in runner.run_decoding(state)]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times)) * 1000


async def start_translator(model: Any, max_slots: int) -> CausalRunner:
    """Do what the mt-engine service does after it has loaded the weights."""
    model = HARDWARE.prepare_model(model)
    reference = compute_reference_output(model, hash_words, GEMMA_HEADS, "bfloat16", CONTEXT_LENGTH)
    runner = CausalRunner(model, GEMMA_HEADS, max_slots, CONTEXT_LENGTH, HARDWARE.create_executor("translator"))
    error = await run_self_check("Gemma-4", reference, runner.run_decoding)
    print(f"Gemma-4: attention within {error:.2%} of the eager pass, over {len(reference.prompt)} tokens")
    return runner


async def main() -> None:
    model = build_gemma("eager")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; milliseconds per token")
    print(f"memory bound: {measure_memory_bound_ms(model):.2f}; transformers, eager: {measure_eager_ms(model):.1f}")
    model.set_attn_implementation(PACKED_ATTENTION)
    print(f"livesub: {await measure_token_ms(await start_translator(model, 4)):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
