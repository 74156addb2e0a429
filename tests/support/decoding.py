"""Helpers that run `CausalRunner` and compare it with transformers' eager attention."""

import asyncio
import random

import numpy as np
import torch

from livesub.models.decoding.decoding_state import DecodingState
from tests.support.tiny_models import HEADS


def generate_prompt(length, seed=0):
    return random.Random(seed).choices(range(20, 90), k=length)


def create_state(prompt, **options):
    return DecodingState(prompt, 8, frozenset(), **{"heads": HEADS, "source_span": slice(3, len(prompt) - 2)} | options)


async def run_to_completion(runner, state):
    """Return the number of passes."""
    return len([None async for _ in runner.run_decoding(state)])


@torch.no_grad()
def assert_matches_eager(eager_model, state):
    tokens, start = torch.tensor([state.prompt + state.output[:-1]]), len(state.prompt) - 1
    expected = eager_model(tokens, output_attentions=True)
    log_probs, tokens = expected.logits[0, start:].log_softmax(-1).max(-1)
    assert state.output == tokens.tolist()
    np.testing.assert_allclose(state.log_probs, log_probs, atol=1e-3)
    rows = torch.stack([expected.attentions[layer][0, head, start:] for layer, head in HEADS], 1).numpy()
    np.testing.assert_allclose(np.stack(state.attention_rows), rows[..., state.source_span], atol=2e-4)


def record_batches(runner):
    """Return a list to which each batch that `runner` runs is appended."""
    batches, run_batch = [], runner.forward_pass.run_batch
    runner.forward_pass.run_batch = lambda batch: batches.append(batch) or run_batch(batch)
    return batches


async def run_growing_sources(runner, stream_count, chunk_count, **options):
    """Run streams whose sources grow, shrink and are partly translated, and return all of their requests."""

    async def run_stream(seed):
        states, accepted, hint = [], [], []
        for source_length in [4 + 3 * seed, 9 + 3 * seed, 7 + 3 * seed, 7 + 3 * seed, 140][:chunk_count]:
            prompt = [*generate_prompt(5), *generate_prompt(source_length, seed + 1), 5, 6, 7, *accepted]
            span = slice(5, 5 + source_length)
            states.append(
                create_state(prompt, source_span=span, stream=str(seed), batchable=True, hint=hint, **options)
            )
            await run_to_completion(runner, states[-1])
            accepted, hint = accepted + states[-1].output[:6], states[-1].output[6:]
        return states

    return [state for states in await asyncio.gather(*map(run_stream, range(stream_count))) for state in states]


def assert_same_results(actual_states, expected_states):
    for actual, expected in zip(actual_states, expected_states, strict=True):
        assert actual.output == expected.output
        np.testing.assert_allclose(actual.log_probs, expected.log_probs, atol=2e-3)
        np.testing.assert_allclose(actual.attention_rows, expected.attention_rows, atol=1e-3)
