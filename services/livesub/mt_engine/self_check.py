"""The start-up check that an engine's attention slices match transformers' eager attention.

A wrong slice raises no error by itself. It only makes the policy commit too early or too late.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from livesub.errors import LivesubError
from livesub.models.decoding.decoding_state import AttentionWeights, DecodingState, Head
from livesub.text.words import split_words

SOURCE_TEXT = "The city will open a new library next to the station, and it has a garden on the roof. "
STEP_COUNT = 3
UNCACHED_TOKENS = 4  # The tokens after the cached prefix, in the run that tests prefix reuse.
# The maximum total variation distance from the reference, for any head. A wrong head gives nearly 1.
TOLERANCE = {"float32": 0.005, "bfloat16": 0.2, "int8": 0.2}


@dataclass(frozen=True)
class ReferenceOutput:
    prompt: list[int]
    encoder_input: list[int]  # Empty for a decoder-only model.
    heads: Sequence[Head]
    output: list[int]
    attention: AttentionWeights  # [token, head, key], over the prompt or the encoder input.
    tolerance: float


@torch.inference_mode()
def compute_reference_output(
    model: Any,
    build_prompt: Callable[[list[str]], list[int]],
    heads: Sequence[Head],
    precision: str,
    context_length: int,
) -> ReferenceOutput:
    """Decode greedily with eager attention and no cache, from a prompt longer than any sliding window.

    `build_prompt` maps source words to the prompt that the service uses. The reference prompt keeps its start and its
    last token, because attention depends on special tokens such as `<bos>`, which often only the chat template adds.
    """
    config = model.config
    window = getattr(config, "sliding_window", None) or 0
    length = (window if window < context_length - 64 else 0) + 24
    *leading_tokens, last_token = build_prompt(split_words(SOURCE_TEXT * (length // len(SOURCE_TEXT.split()) + 1)))
    prompt, encoder_input = [*leading_tokens[: length - 1], last_token], []
    if config.is_encoder_decoder:
        prompt, encoder_input = [config.decoder_start_token_id], prompt
    tokens, rows = list(prompt), []
    submodels = [module for module in model.modules() if hasattr(module, "set_attn_implementation")]
    implementation = config._attn_implementation
    try:
        for submodel in submodels:
            submodel.config._attn_implementation = "eager"
        for _ in range(STEP_COUNT):
            inputs = (
                {"input_ids": encoder_input, "decoder_input_ids": tokens} if encoder_input else {"input_ids": tokens}
            )
            tensors = {name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}
            result = model(**tensors, use_cache=False, output_attentions=True)
            layers = result.cross_attentions if encoder_input else result.attentions
            rows.append([layers[layer][0, head, -1, :length].float().cpu().numpy() for layer, head in heads])
            tokens.append(int(result.logits[0, -1].argmax()))
    finally:
        for submodel in submodels:
            submodel.config._attn_implementation = implementation
    return ReferenceOutput(prompt, encoder_input, heads, tokens[len(prompt) :], np.array(rows), TOLERANCE[precision])


async def run_self_check(
    name: str, reference: ReferenceOutput, run_decoding: Callable[[DecodingState], AsyncGenerator[None]]
) -> float:
    """Decode the reference prompt in one batch, both uncached and from a cached prefix with a hint.

    Return the largest attention error. Raise if it exceeds `reference.tolerance`.
    """

    async def decode_prompt(stream: str, prompt: list[int], hint: list[int], step_count: int) -> DecodingState:
        span = slice(0, min(reference.attention.shape[2], len(reference.encoder_input or prompt)))
        decoding = DecodingState(
            prompt,
            step_count,
            frozenset(),
            hint,
            heads=reference.heads,
            source_span=span,
            stream=stream,
            batchable=True,
        )
        async for _ in run_decoding(decoding):
            pass
        return decoding

    await decode_prompt(" self-check 1", reference.prompt[:-UNCACHED_TOKENS] or reference.prompt, [], 1)
    decodings = await asyncio.gather(
        decode_prompt(" self-check 1", reference.prompt, reference.output, STEP_COUNT),
        decode_prompt(" self-check 2", reference.prompt, [], STEP_COUNT),
    )
    error = max(_compute_attention_error(reference, decoding) for decoding in decodings)
    if not error <= reference.tolerance:
        cause = "is not finite" if np.isinf(error) else f"differs from eager attention by {error:.1%}"
        raise LivesubError(f"{name} failed its self-check: the engine's attention {cause}")
    return error


def _compute_attention_error(reference: ReferenceOutput, decoding: DecodingState) -> float:
    # Rounding may change the argmax. Rows are comparable up to and including the first differing token.
    matches = [expected == actual for expected, actual in zip(reference.output, decoding.output, strict=True)]
    row_count = [*matches, False].index(False) + 1
    difference = np.abs(np.array(decoding.attention_rows[:row_count]) - reference.attention[:row_count])
    return float(np.nan_to_num(difference.sum(2).mean(0).max() / 2, nan=np.inf, posinf=np.inf))
