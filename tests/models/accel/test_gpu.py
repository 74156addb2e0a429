"""The Triton kernels and CUDA graphs on a GPU, against transformers' eager attention on the CPU."""

import asyncio
import threading

import pytest
import torch

from livesub.models.accel.cuda_graphs import capture_graphs
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.models.hardware_config import HardwareConfig
from tests.support import tiny_models
from tests.support.decoding import (
    assert_matches_eager,
    assert_same_results,
    create_state,
    generate_prompt,
    run_growing_sources,
    run_to_completion,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def create_runner(architecture, device, use_cuda_graphs=True):
    hardware = HardwareConfig(device)
    model = hardware.prepare_model(tiny_models.build_causal_model(architecture, PACKED_ATTENTION))
    return CausalRunner(model, tiny_models.HEADS, 24, 256, hardware.create_executor("test"), use_cuda_graphs)


@pytest.mark.parametrize(
    ("architecture", "use_cuda_graphs"),
    [*((name, True) for name in ("gemma4", "gemma3", "qwen3", "smollm3", "llama", "hunyuan")), ("gemma4", False)],
)
async def test_any_mix_of_streams_gives_the_results_of_the_cpu(architecture, use_cuda_graphs):
    runner = create_runner(architecture, "cuda", use_cuda_graphs)
    eager_model, hints = tiny_models.build_causal_model(architecture, "eager"), [[]] * 30
    for growth in (0, 3):
        states = [
            create_state([*generate_prompt(9 + 3 * n + growth, seed=n), 5, 6], stream=str(n), batchable=True, hint=hint)
            for n, hint in enumerate(hints)
        ]
        await asyncio.gather(*(run_to_completion(runner, state) for state in states))
        for state in states:
            assert_matches_eager(eager_model, state)
        hints = [state.output for state in states]
    for stream_count in (1, 5):
        arguments = {"stream_count": stream_count, "chunk_count": 5, "refresh_count": 4, "repetition_penalty": 1.3}
        expected = await run_growing_sources(create_runner(architecture, "cpu"), **arguments)
        assert_same_results(await run_growing_sources(runner, **arguments), expected)


def test_a_capture_can_use_the_memory_of_cached_blocks():
    """Without their release, the warm-up's block and the graph's would together exceed the limit."""
    torch.cuda.empty_cache()
    size, total = 2**30, torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5 * size) / total)
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            ((graph, result),) = capture_graphs([lambda: torch.ones(size // 4, device="cuda")[-1] + 1])
            graph.replay()
            assert result.item() == 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_loading_a_model_does_not_invalidate_the_capture_of_another_thread():
    hardware, stopped = HardwareConfig("cuda"), threading.Event()

    def load_models():
        while not stopped.wait(0.001):
            hardware.prepare_model(torch.nn.Linear(1024, 1024))
            hardware.release_memory()

    def add_slowly():
        result = torch.ones(1, device="cuda")
        stopped.wait(0.2)
        return result + 1

    loading = hardware.create_executor("loading").submit_job(load_models)
    try:
        graphs = hardware.create_executor("capture").submit_job(lambda: capture_graphs([add_slowly] * 3)).result()
    finally:
        stopped.set()
    loading.result()
    for graph, result in graphs:
        graph.replay()
        assert result.item() == 2
