"""Decoding with an encoder-decoder model (Whisper, T5, Marian), capturing a few heads' cross-attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, EncoderDecoderCache

from livesub.models.decoding.attention_replay import build_causal_mask
from livesub.models.decoding.decoding_state import DecodingState, Head
from livesub.models.decoding.sampling import apply_repetition_penalty, select_greedy_tokens

SEQ2SEQ_ATTENTION = "livesub_seq2seq"  # Load the model with this `attn_implementation`.


def _compute_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    scaling: float,
    position_bias: torch.Tensor | None = None,
    source_bias: torch.Tensor | None = None,
    cross_attention: dict[Head, torch.Tensor] | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Store the attention logits of each head that is a key of `cross_attention` as its value."""
    query_count, key_count = query.shape[2], key.shape[2]
    bias = position_bias if position_bias is not None or module.is_causal else source_bias
    if module.is_causal and query_count > 1:
        mask = build_causal_mask(torch.arange(key_count - query_count, key_count, device=key.device), key_count, None)
        bias = mask if bias is None else bias.masked_fill(~mask, -torch.inf)
    elif not module.is_causal and cross_attention:
        for layer, head in cross_attention:
            if layer == module.layer_idx:
                logits = query[0, head].float() @ key[0, head].float().T * scaling
                cross_attention[layer, head] = logits if source_bias is None else logits + source_bias[0, 0]
    return scaled_dot_product_attention(query, key, value, bias, scale=scaling).transpose(1, 2), None


AttentionInterface.register(SEQ2SEQ_ATTENTION, _compute_attention)


class Seq2SeqRunner:
    """Decodes one request from one encoder output. `source_bias` is added to the cross-attention logits."""

    def __init__(
        self,
        model: Any,
        encoder_output: torch.Tensor,
        state: DecodingState,
        suppressed_tokens: Sequence[int] = (),
        source_bias: torch.Tensor | None = None,
    ) -> None:
        self._model, self._encoder_output, self._state = model, encoder_output, state
        self._suppressed_tokens = torch.tensor(suppressed_tokens, dtype=torch.long, device=encoder_output.device)
        self._source_bias = source_bias
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())

    @torch.inference_mode()
    def compute_first_logits(self, token: int, source_bias: torch.Tensor) -> torch.Tensor:
        """Return the logits after `token` alone. Call it before `run_pass`, which reuses the source's keys."""
        tokens = torch.tensor([[token]], device=self._encoder_output.device)
        inputs = {"encoder_outputs": (self._encoder_output,), "cache": self._cache, "source_bias": source_bias}
        logits: torch.Tensor = self._model(decoder_input_ids=tokens, use_cache=True, **inputs).logits[0, 0]
        return logits

    @torch.inference_mode()
    def run_pass(self) -> None:
        state, device = self._state, self._encoder_output.device
        self._cache.crop(state.cached_length - self._cache.get_seq_length())
        tokens = torch.tensor([state.prepare_next_pass()], device=device)
        captured = dict.fromkeys(state.heads, torch.empty(0))
        # The output layer is the largest, so the prompt and the forced tokens skip it.
        row_count, forced_count = state.logit_row_count, state.forced_row_count
        output_layer = self._model.get_output_embeddings()
        with output_layer.register_forward_pre_hook(lambda _, inputs: inputs[0][:, forced_count - row_count :]):
            logits = self._model(
                encoder_outputs=(self._encoder_output,),
                decoder_input_ids=tokens,
                cache=self._cache,
                use_cache=True,
                source_bias=self._source_bias,
                cross_attention=captured,
            ).logits[0]
        logits.index_fill_(1, self._suppressed_tokens, -torch.inf)
        if state.repetition_penalty != 1:
            seen_tokens = torch.from_numpy(state.build_seen_tokens()[forced_count:]).to(device)
            apply_repetition_penalty(logits, seen_tokens, state.repetition_penalty)
        predictions, log_probs = (result.tolist() for result in select_greedy_tokens(logits))
        attention = None
        if captured:
            attention = torch.stack(list(captured.values()), 1)[-row_count:].softmax(-1).cpu().numpy()
        state.accept_tokens([0] * forced_count + predictions, [0.0] * forced_count + log_probs, attention)
