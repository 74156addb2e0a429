"""Compares the vLLM engine with transformers' eager attention. The tests share one engine per model."""

import asyncio

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from livesub.errors import LivesubError
from tests.support.decoding import generate_prompt, run_to_completion
from tests.support.tiny_models import HEADS
from tests.vllm import harness
from tests.vllm.harness import assert_matches_eager, create_state, generate_reference

gemma_only = pytest.mark.parametrize("directory", ["gemma"], indirect=True)


@pytest.fixture(scope="module", params=["gemma", "smollm"])
def directory(request):
    return request.getfixturevalue(f"{request.param}_directory")


@pytest.fixture(scope="module")
def eager_model(directory):
    return AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager", dtype=torch.float32)


@pytest.fixture(scope="module")
def shared_engine(directory, gemma_directory, tmp_path_factory):
    # Five usable blocks of 32 tokens, and chunked prefill for long prompts.
    small_cache = {"num_gpu_blocks_override": 6, "max_num_batched_tokens": 64}
    # Enable torch.compile and warm-up, as on a GPU. They are too slow for SmolLM2.
    compiled = {"enforce_eager": False} if directory == gemma_directory else {}
    engine = harness.start_engine(tmp_path_factory.mktemp("spy") / "log", directory, HEADS, **small_cache, **compiled)
    yield engine
    asyncio.run(engine.close())


@pytest.fixture
def engine(shared_engine):
    shared_engine.read_new_steps()
    return shared_engine


async def test_capture_does_not_change_tokens(engine, directory, tmp_path):
    captured, uncaptured = create_state(generate_prompt(20, 1)), create_state(generate_prompt(20, 1), heads=())
    await run_to_completion(engine, captured)
    engine_without_capture = harness.start_engine(tmp_path / "log", directory, [])
    try:
        await run_to_completion(engine_without_capture, uncaptured)
    finally:
        await engine_without_capture.close()
    assert len(captured.output) == len(captured.attention_rows) == 6
    assert (uncaptured.output, uncaptured.attention_rows) == (captured.output, [])
    np.testing.assert_allclose(uncaptured.log_probs, captured.log_probs, atol=1e-4)


async def test_batched_requests_get_their_own_attention(engine, eager_model):
    decodings = [
        create_state(generate_prompt(6 + 3 * index, 10 + index), 3, heads=HEADS[index:][::-1]) for index in range(5)
    ]
    await asyncio.gather(*(run_to_completion(engine, decoding) for decoding in decodings))
    assert max(step["requests"] for step in engine.read_new_steps()) >= 3
    for decoding in decodings:
        assert_matches_eager(eager_model, decoding)


async def test_growing_source_hits_the_prefix_cache(engine, eager_model):
    first = create_state([*generate_prompt(70, 2), 5, 6], 3)
    await run_to_completion(engine, first)
    second = create_state([*generate_prompt(74, 2), 5, 6], 3, hint=first.output)
    await run_to_completion(engine, second)
    assert sum(step["cache_hits"] for step in engine.read_new_steps()) == 64
    assert_matches_eager(eager_model, first)
    assert_matches_eager(eager_model, second)


async def test_attention_is_correct_after_preemption_and_block_reuse(engine, eager_model):
    prompts = [generate_prompt(50, 20 + index) for index in range(2)]
    decodings = [create_state(prompt, 22, hint=generate_reference(eager_model, prompt, 19)) for prompt in prompts]
    await asyncio.gather(*(run_to_completion(engine, decoding) for decoding in decodings))
    assert any(step["preempted"] for step in engine.read_new_steps())
    for decoding in decodings:
        assert_matches_eager(eager_model, decoding)


async def test_hint_reduces_steps_without_changing_the_output(engine, eager_model):
    prompt = generate_prompt(20, 3)
    correct_hint = generate_reference(eager_model, prompt, 10)
    incorrect_hint = [*correct_hint[:4], 10**9, *correct_hint[5:]]
    for hint, max_steps in [(correct_hint, 2), (incorrect_hint, 6)]:
        decoding = create_state(prompt, 10, hint=hint)
        assert await run_to_completion(engine, decoding) <= max_steps
        assert_matches_eager(eager_model, decoding)


@gemma_only
async def test_speculated_stop_token_ends_decoding_and_has_an_attention_row(engine, eager_model):
    prompt = generate_prompt(20, 4)
    expected = generate_reference(eager_model, prompt, 8)
    decoding = create_state(prompt, 8, stop_tokens=[expected[3]], hint=expected)
    await run_to_completion(engine, decoding)
    assert (decoding.stopped, decoding.output, len(decoding.attention_rows)) == (True, expected[:3], 4)
    assert_matches_eager(eager_model, decoding)


@gemma_only
async def test_decoding_can_fill_the_context(engine, eager_model):
    prompt = generate_prompt(harness.CONTEXT_LENGTH - 5, 8)
    decoding = create_state(prompt, 5, hint=generate_reference(eager_model, prompt, 3))
    await run_to_completion(engine, decoding)
    assert len(decoding.output) == 5
    assert_matches_eager(eager_model, decoding)


@gemma_only
async def test_repetition_penalty_matches_transformers(engine, eager_model):
    prompt = generate_prompt(40, 5)
    expected = generate_reference(eager_model, prompt, 8, repetition_penalty=1.6)
    assert expected != generate_reference(eager_model, prompt, 8)
    decoding = create_state(prompt, 8, repetition_penalty=1.6, hint=[*expected[:5], 7])
    await run_to_completion(engine, decoding)
    assert decoding.output == expected


@gemma_only
async def test_attention_is_streamed_and_closing_aborts_the_request(engine, eager_model):
    cancelled = create_state(generate_prompt(10, 6), 110)
    steps = engine.run_decoding(cancelled)
    await anext(steps)
    await steps.aclose()
    assert len(cancelled.output) == 1
    assert_matches_eager(eager_model, cancelled)
    engine.read_new_steps()
    await run_to_completion(engine, create_state(generate_prompt(10, 7), 1))
    engine.read_new_steps()
    await run_to_completion(engine, create_state(generate_prompt(10, 7), 2))
    assert max(step["requests"] for step in engine.read_new_steps()) == 1


@gemma_only
async def test_invalid_request_does_not_affect_later_requests(engine, eager_model):
    for invalid, reason in [
        (create_state(generate_prompt(harness.CONTEXT_LENGTH, 0)), "context limit"),
        (create_state([5, 10**6]), "vocabulary"),
        (create_state([5, 6], heads=[(3, 3)]), "not captured"),
    ]:
        with pytest.raises(LivesubError, match=reason):
            await run_to_completion(engine, invalid)
    valid = create_state(generate_prompt(10, 9), 2)
    await run_to_completion(engine, valid)
    assert_matches_eager(eager_model, valid)


@gemma_only
@pytest.mark.skipif(not harness.HAS_GPU, reason="CUDA graphs need a GPU")
async def test_capture_works_inside_a_full_cuda_graph(engine, eager_model):
    decoding = create_state(generate_prompt(12, 30))
    await run_to_completion(engine, decoding)
    replay_counts = [step["graph_replay_count"] for step in engine.read_new_steps() if step["requests"]]
    assert set(np.diff(replay_counts[1:])) == {1}
    assert_matches_eager(eager_model, decoding)


@gemma_only
def test_process_listens_only_on_loopback(engine):
    process = psutil.Process(engine.process.pid)
    sockets = [socket for member in [process, *process.children(True)] for socket in member.net_connections("inet")]
    assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
