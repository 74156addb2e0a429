"""The GPU path without a GPU: Triton interprets the kernels, and a graph's replay is simulated by running it again."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from livesub.models.decoding import causal_runner, sampling
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.models.hardware_config import HardwareConfig
from livesub.runtime.thread_executor import ThreadExecutor
from tests.support import tiny_models
from tests.support.decoding import assert_same_results, create_state, generate_prompt, run_to_completion

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs on the GPU")]


def test_padded_batches_equal_the_eager_pass():
    """Triton reads TRITON_INTERPRET on import, so this needs a new process."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


@pytest.mark.parametrize("capability", [80, 90])
@torch.inference_mode()
def test_the_kernels_compile_for_ampere_and_hopper(monkeypatch, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from livesub.models.accel import cuda_graph_forward_pass as graphs

    types = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64", int: "i32", float: "fp32"}
    compiled = {}

    def compile_kernel(kernel, *arguments, grid, warmup, launch_pdl=False, num_warps=4, num_stages=3, **options):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | dict.fromkeys(options, capability >= 90)
        constants = {name: value for name, value in values.items() if name.isupper() or value is None}
        signature = {
            name: "constexpr" if name in constants else types[getattr(value, "dtype", type(value))]
            for name, value in values.items()
        }
        aligned = [index for index, name in enumerate(values) if signature[name][0] == "*" or name.endswith("offset")]
        source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
        if source.hash() not in compiled:
            settings = {"num_warps": num_warps, "num_stages": num_stages}
            compiled[source.hash()] = triton.compile(source, GPUTarget("cuda", capability, 32), settings).metadata

    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    monkeypatch.setattr(graphs, "capture_graphs", simulate_capture)
    model = tiny_models.build_causal_model("gemma4", PACKED_ATTENTION, head_dim=256, global_head_dim=512)
    forward_pass = graphs.CudaGraphForwardPass(HardwareConfig().prepare_model(model.bfloat16()), tiny_models.HEADS, 32)
    forward_pass._graphs[1, 1].replay()
    forward_pass._graphs[8, 8].replay()
    graphs.move_cached_positions(forward_pass.layout, forward_pass._origin, torch.zeros(1, 5, dtype=torch.long))
    assert len({metadata.name for metadata in compiled.values()}) == 7
    assert max(metadata.shared for metadata in compiled.values()) < 99 * 1024  # The limit of consumer cards.


def simulate_capture(functions):
    return [(SimpleNamespace(replay=function), None) for function in functions]


async def run_requests(runner, embeddings):
    """Cover two streams in a pass, a hint, moves in both directions, a penalty, and passes of one token."""
    options = {"heads": [(0, 1), (2, 0)], "batchable": True, "refresh_count": 1}
    states = [create_state(generate_prompt(6, 1), stream="b", embeddings=embeddings, embeddings_start=2, **options)]
    for length in (9, 12, 10):
        prompt = [*generate_prompt(length), *range(5, 15)]
        states.append(create_state(prompt, source_span=slice(1, length), stream="a", repetition_penalty=1.5, **options))
    for state in states:
        state.max_new_tokens = 1
    states[0].max_new_tokens, states[0].hint = 3, [4, 9]
    if embeddings is None:
        states[0].embeddings_start = -1
    await asyncio.gather(*(run_to_completion(runner, state) for state in states))
    return states


async def compare_with_eager_pass():
    from livesub.models.accel import cuda_graph_forward_pass as graphs

    graphs.capture_graphs, graphs.select_greedy_tokens = simulate_capture, sampling.select_greedy_tokens_blockwise
    torch.cuda.current_stream = mock.Mock()
    size = {"num_hidden_layers": 4, "layer_types": tiny_models.LAYER_TYPES[:4], "intermediate_size": 16}
    for architecture, embeddings in (("gemma4", None), ("smollm3", torch.randn(2, 64))):
        model = HardwareConfig().prepare_model(tiny_models.build_causal_model(architecture, PACKED_ATTENTION, **size))
        arguments = model, [(0, 1), (2, 0)], 2, 32, ThreadExecutor("test")
        expected = await run_requests(causal_runner.CausalRunner(*arguments), embeddings)
        create_graphs = torch.inference_mode()(lambda *arguments: graphs.CudaGraphForwardPass(*arguments[:3]))
        with mock.patch.object(causal_runner, "create_forward_pass", create_graphs):
            assert_same_results(await run_requests(causal_runner.CausalRunner(*arguments), embeddings), expected)


if __name__ == "__main__":
    asyncio.run(compare_with_eager_pass())
