"""The decoder-only engine against transformers' eager path."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from livesub.models.decoding import sampling, slot_allocator
from livesub.models.decoding.causal_runner import CausalRunner
from livesub.models.decoding.kv_cache import CAPACITY_STEP
from livesub.models.decoding.packed_attention import PACKED_ATTENTION
from livesub.models.hardware_config import HardwareConfig
from livesub.runtime.thread_executor import ThreadExecutor
from tests.support import tiny_models
from tests.support.decoding import (
    assert_matches_eager,
    create_state,
    generate_prompt,
    record_batches,
    run_growing_sources,
    run_to_completion,
)
from tests.support.tiny_models import HEADS

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FUSED_ARCHITECTURES = ["gemma4", "gemma3", "qwen3", "smollm3", "llama"]


def build_models(architecture):
    """Return the model for the engine and the reference model."""

    def build_model(attention):
        if architecture != SMOLLM2:
            return tiny_models.build_causal_model(architecture, attention)
        return AutoModelForCausalLM.from_pretrained(SMOLLM2, attn_implementation=attention, dtype=torch.float32)

    return HardwareConfig().prepare_model(build_model(PACKED_ATTENTION)), build_model("eager")


@pytest.fixture(scope="module", params=[*FUSED_ARCHITECTURES, "hunyuan", SMOLLM2])
def models(request):
    return build_models(request.param)


@pytest.fixture(scope="module")
def model():
    return build_models("smollm3")[0]


def create_runner(model, max_slots=4):
    return CausalRunner(model, HEADS, max_slots, 256, ThreadExecutor("test"))


@pytest.mark.parametrize("length", [6, 4 * tiny_models.WINDOW, CAPACITY_STEP - 2])
async def test_results_equal_eager_attention_past_the_window_and_the_initial_capacity(models, length):
    state = create_state(generate_prompt(length))
    await run_to_completion(create_runner(models[0]), state)
    assert_matches_eager(models[1], state)


async def test_logits_are_bit_identical_with_capture_on_and_off(models):
    logits = {True: [], False: []}
    for capture, recorded in logits.items():
        runner = create_runner(models[0])
        with models[0].lm_head.register_forward_hook(lambda _, __, out, into=recorded: into.append(out.clone())):
            await run_to_completion(runner, create_state(generate_prompt(20), heads=HEADS if capture else ()))
    assert len(logits[True]) == 8
    assert all(torch.equal(on, off) for on, off in zip(*logits.values(), strict=True))


async def test_a_growing_source_reuses_the_prefix_and_verifies_the_hint_in_one_pass(models):
    runner = create_runner(models[0])
    first = create_state([*generate_prompt(20), 5, 6], stream="a")
    await run_to_completion(runner, first)
    grown, batches = create_state([*generate_prompt(23), 5, 6], stream="a", hint=first.output), record_batches(runner)
    await run_to_completion(runner, grown)
    assert (batches[0].token_count, batches[0].row_count) == (3 + 2 + 7, 8)
    assert_matches_eager(models[1], grown)
    repeated = create_state(grown.prompt, stream="a", hint=grown.output)
    assert await run_to_completion(runner, repeated) == 1
    assert_matches_eager(models[1], repeated)


async def test_more_streams_than_slots_are_batched_without_mixing(models):
    runner = create_runner(models[0], max_slots=3)
    states = [create_state(generate_prompt(9 + 3 * n, seed=n), stream=str(n), batchable=True) for n in range(5)]
    batches = record_batches(runner)
    await asyncio.gather(*(run_to_completion(runner, state) for state in states))
    assert len(batches) < 20 and len(batches[0].sequences) == 3
    for state in states:
        assert_matches_eager(models[1], state)


async def test_the_repetition_penalty_equals_that_of_transformers(models):
    prompt = generate_prompt(30)
    options = {"max_new_tokens": 8, "do_sample": False, "repetition_penalty": 1.6, "eos_token_id": None}
    expected = models[1].generate(torch.tensor([prompt]), attention_mask=torch.ones(1, 30), **options)[0, 30:].tolist()
    state = create_state(prompt, repetition_penalty=1.6, hint=[*expected[:5], 7])
    await run_to_completion(create_runner(models[0]), state)
    assert state.output == expected


async def test_nothing_is_decoded_after_the_consumer_stops(model):
    state = create_state(generate_prompt(10))
    passes = create_runner(model).run_decoding(state)
    await anext(passes)
    await passes.aclose()
    await asyncio.sleep(0.1)
    assert len(state.output) == 1


@pytest.mark.parametrize("architecture", FUSED_ARCHITECTURES)
async def test_a_moved_suffix_equals_transformers_with_the_previous_keys_and_values(architecture):
    """The reference substitutes the outputs of the key and value projections, so it applies RoPE itself."""
    model, eager_model = build_models(architecture)
    runner = create_runner(model)
    batches = record_batches(runner)
    states = await run_growing_sources(runner, stream_count=1, chunk_count=5, refresh_count=4)
    suffixes = {}  # By projection: its outputs after the source in the previous request.

    def substitute_suffix(module, _inputs, output):
        if module in suffixes:
            kept_count = len(state.prompt) - state.source_span.stop - 4
            output[:, state.source_span.stop : len(state.prompt) - 4] = suffixes[module][:, :kept_count]
        suffixes[module] = output[:, state.source_span.stop :].clone()

    for name, module in eager_model.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            module.register_forward_hook(substitute_suffix)
    for state in states:
        assert_matches_eager(eager_model, state)
    first_passes = [batch for batch in batches if batch.token_count > batch.row_count]
    assert [batch.token_count - batch.row_count + 1 for batch in first_passes] == [12, 5 + 4, 4, 4, 133 + 4]


async def test_an_unknown_architecture_ignores_refresh_count():
    model, eager_model = build_models("hunyuan")
    for state in await run_growing_sources(create_runner(model), stream_count=1, chunk_count=3, refresh_count=4):
        assert_matches_eager(eager_model, state)


async def test_exact_requests_and_new_sentences_reuse_no_moved_position():
    model, eager_model = build_models("smollm3")
    runner = create_runner(model)
    *_, last = await run_growing_sources(runner, stream_count=1, chunk_count=3, refresh_count=4)
    other_source = [*last.prompt[:5], 9, *last.prompt[6:]]
    for state in (
        create_state(last.prompt, source_span=last.source_span, stream="copy", batchable=True),
        create_state(last.prompt, source_span=last.source_span, stream=last.stream),
        create_state(other_source, source_span=last.source_span, stream=last.stream, refresh_count=4),
    ):
        await run_to_completion(runner, state)
        assert_matches_eager(eager_model, state)


async def test_a_moved_suffix_does_not_depend_on_when_the_last_draft_was_cancelled(model):
    results = []
    for pass_count in (5, 6, 8):
        runner, first = create_runner(model), create_state([*generate_prompt(9), 5, 6], stream="a", refresh_count=1)
        passes = runner.run_decoding(first)
        for _ in range(pass_count):
            await anext(passes)
        await passes.aclose()
        prompt, batches = [*generate_prompt(12), 5, 6, *first.output[:5]], record_batches(runner)
        second = create_state(prompt, source_span=slice(3, 12), stream="a", refresh_count=1)
        await run_to_completion(runner, second)
        assert batches[0].token_count == 3 + 1
        results.append((second.output, second.log_probs, np.array(second.attention_rows).tolist()))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("batchable", "token_count"), [(True, 2), (False, 22)])
async def test_a_new_batchable_stream_copies_the_longest_cached_prefix(models, batchable, token_count):
    runner = create_runner(models[0])
    for length in (10, 20, 15):
        await run_to_completion(runner, create_state([*generate_prompt(length), 5], stream=str(length)))
    state, batches = create_state(generate_prompt(22), stream="new", batchable=batchable), record_batches(runner)
    await run_to_completion(runner, state)
    assert batches[0].token_count == token_count
    assert_matches_eager(models[1], state)


async def test_proposed_tokens_change_only_the_number_of_passes(model):
    runner, expected, outputs = create_runner(model), create_state(generate_prompt(10)), []
    await run_to_completion(runner, expected)

    def propose_tokens(output, _hint_remainder):
        outputs.append(list(output))
        return [*expected.output[len(output) :][:2], 3]

    state = create_state(expected.prompt, propose_tokens=propose_tokens)
    assert await run_to_completion(runner, state) == 3
    assert state.output == expected.output
    assert outputs == [expected.output[:length] for length in (0, 3, 6)]


async def test_cache_memory_follows_the_streams_in_use(model, monkeypatch):
    runner = create_runner(model, max_slots=100)
    assert not runner.allocator.slots
    for _ in range(3):
        await run_to_completion(runner, create_state(generate_prompt(10)))
    assert [slot.cache.capacity for slot in runner.allocator.slots] == [CAPACITY_STEP]
    runner = create_runner(model, max_slots=100)
    monkeypatch.setattr(slot_allocator, "IDLE_TIMEOUT_S", 0)
    states = [create_state(generate_prompt(10), stream=str(n), batchable=True) for n in range(10)]
    passes = [runner.run_decoding(state) for state in states]
    await asyncio.gather(*map(anext, passes))
    for active_count, slot_count in ((10, 10), (6, 6), (0, slot_allocator.MIN_SLOT_COUNT)):
        await asyncio.gather(*(generator.aclose() for generator in passes[active_count:]))
        await asyncio.sleep(0.01)
        assert len(runner.allocator.slots) == slot_count


@pytest.mark.parametrize("vocabulary_size", [96, 2048, 5000])
def test_blockwise_selection_equals_plain_selection(vocabulary_size):
    logits = torch.randn(5, vocabulary_size, generator=torch.Generator().manual_seed(0)) * 4 - 20
    torch.testing.assert_close(sampling.select_greedy_tokens_blockwise(logits), sampling.select_greedy_tokens(logits))
