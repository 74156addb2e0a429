"""Decodes a batch of Whisper requests together, each with its own prompt, hint and audio length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from livesub.models.decoding.decoding_state import DecodingState
from livesub.models.decoding.sampling import select_greedy_tokens


class WhisperBatchRunner:
    """`encoder_output` is [request, frame, hidden], and `source_bias` [request, 1, 1, frame] masks its padding.

    The requests have the same `heads` and no repetition penalty.
    """

    def __init__(
        self,
        model: Any,
        encoder_output: torch.Tensor,
        states: Sequence[DecodingState],
        suppressed_tokens: Sequence[int],
        source_bias: torch.Tensor,
    ) -> None:
        self._decoder, self._output_layer = model.get_decoder(), model.get_output_embeddings()
        self._states, self._source_bias = states, source_bias
        self._suppressed_tokens = torch.tensor(suppressed_tokens, device=encoder_output.device)
        self._head_count = model.config.decoder_attention_heads
        # No request feeds its last position, so padding tokens use that of the longest.
        self._length = max(len(state.prompt) + state.max_new_tokens for state in states)
        shape = len(self._decoder.layers), 2, len(states), self._length, model.config.d_model
        self._cache = encoder_output.new_zeros(shape)
        self._source_cache = [
            (layer.encoder_attn.k_proj(encoder_output), layer.encoder_attn.v_proj(encoder_output))
            for layer in self._decoder.layers
        ]

    def run_pass(self) -> None:
        """Advance every unfinished request."""
        feeds = {index: state.prepare_next_pass() for index, state in enumerate(self._states) if not state.finished}
        width = max(map(len, feeds.values()))
        inputs, logit_indices = np.zeros((2, len(self._states), width), np.int64), list[int]()
        inputs[1] = self._length - 1
        for index, tokens in feeds.items():
            state, end = self._states[index], index * width + len(tokens)
            inputs[0, index, : len(tokens)] = tokens
            inputs[1, index, : len(tokens)] = np.arange(len(tokens)) + state.cached_length
            logit_indices += range(end - state.logit_row_count, end)
        tokens_and_positions = torch.from_numpy(inputs).to(self._cache.device)
        rows = torch.tensor(logit_indices, device=self._cache.device)
        hidden, captured = self._run_decoder(*tokens_and_positions)
        logits = self._output_layer(hidden.flatten(0, 1)[rows]).index_fill_(1, self._suppressed_tokens, -torch.inf)
        attention = torch.stack(captured, 2).flatten(0, 1)[rows].softmax(-1).cpu().numpy() if captured else None
        predictions, log_probs = (result.tolist() for result in select_greedy_tokens(logits))
        start = 0
        for state in (self._states[index] for index in feeds):
            span, forced_count = slice(start, start := start + state.logit_row_count), state.forced_row_count
            scores = [0.0] * forced_count + log_probs[span][forced_count:]
            state.accept_tokens(predictions[span], scores, None if attention is None else attention[span])

    def _run_decoder(self, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the hidden states [request, token, hidden], and each head's cross-attention logits."""
        hidden = self._decoder.embed_tokens(tokens) + self._decoder.embed_positions.weight[positions]
        mask = (torch.arange(self._length, device=tokens.device) <= positions[:, None, :, None]).to(hidden.dtype).log_()
        cache_indices, captured = positions[..., None].expand_as(hidden), dict.fromkeys(self._states[0].heads, hidden)
        for index, (layer, (keys, values)) in enumerate(zip(self._decoder.layers, self._cache, strict=True)):
            normalised, attention = layer.self_attn_layer_norm(hidden), layer.self_attn
            keys.scatter_(1, cache_indices, attention.k_proj(normalised))
            values.scatter_(1, cache_indices, attention.v_proj(normalised))
            hidden = hidden + attention.out_proj(
                self._compute_attention(attention.q_proj(normalised), keys, values, mask)
            )
            attention, (keys, values) = layer.encoder_attn, self._source_cache[index]
            queries = attention.q_proj(layer.encoder_attn_layer_norm(hidden))
            hidden = hidden + attention.out_proj(self._compute_attention(queries, keys, values, self._source_bias))
            for head in [head for head_layer, head in captured if head_layer == index]:
                head_queries, head_keys = (self._split_heads(tensor)[:, head].float() for tensor in (queries, keys))
                captured[index, head] = head_queries @ head_keys.mT * attention.scaling + self._source_bias[:, 0]
            hidden = hidden + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
        return self._decoder.layer_norm(hidden), list(captured.values())

    def _split_heads(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(vectors, 2, (self._head_count, -1)).transpose(1, 2)

    def _compute_attention(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        heads = [self._split_heads(tensor) for tensor in (queries, keys, values)]
        return scaled_dot_product_attention(heads[0], heads[1], heads[2], bias).transpose(1, 2).flatten(2)
