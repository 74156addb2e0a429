"""Runs any transformers causal LM over packed sequences, by replacing its attention function.

transformers calls that function in every layer with the queries and keys after their norm and RoPE, the scale and
the sliding window. It therefore serves every architecture, and also reveals each layer's shape.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface

from livesub.errors import LivesubError
from livesub.models.decoding.kv_cache import CacheLayout, LayerSpec
from livesub.models.decoding.operations import Operations

PACKED_ATTENTION = "livesub_packed"  # Load the model with this `attn_implementation`.


def _dispatch_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    attention_callback: Callable[..., torch.Tensor],
    scaling: float,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise LivesubError("models with capped attention logits or attention sinks are not supported")
    vectors = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]  # [token, head, dim]
    output = attention_callback(module.layer_idx, vectors, scaling, sliding_window)
    return output.reshape(1, *vectors[0].shape), None


AttentionInterface.register(PACKED_ATTENTION, _dispatch_attention)


def _list_kv_layers(config: Any) -> list[int]:
    """Return for each layer the layer whose keys it reads: itself, or the last unshared layer of its type."""
    unshared_count = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", 0) or 0)
    layer_types = getattr(config, "layer_types", None) or []
    last_of_type = {layer_type: index for index, layer_type in enumerate(layer_types[:unshared_count])}
    return [*range(unshared_count), *(last_of_type[layer_type] for layer_type in layer_types[unshared_count:])]


def probe_layers(model: Any) -> list[LayerSpec]:
    """Describe the attention layers by running one token through `model`."""
    kv_layers, specs = _list_kv_layers(model.config), {}

    def record_layer(layer: int, vectors: list[torch.Tensor], scale: float, window: int | None) -> torch.Tensor:
        _, head_count, head_dim = vectors[0].shape
        specs[layer] = LayerSpec(head_count, vectors[1].shape[1], head_dim, scale, window, kv_layers[layer])
        return vectors[0]

    model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False, attention_callback=record_layer)
    if len(specs) != len(kv_layers):
        raise LivesubError("models with layers that have no attention are not supported")
    return list(specs.values())


class TransformersDecoder:
    """The fallback for architectures that `FusedDecoder` does not implement. It does not know their RoPE."""

    can_move_keys = False

    def __init__(self, model: Any, context_length: int) -> None:
        self._model = model
        self.layout = CacheLayout(probe_layers(model), {}, model.get_input_embeddings().weight.new_empty(0))
        for module in model.modules():
            # Dynamic RoPE synchronises with the host, which a CUDA graph forbids, to detect longer contexts than ours.
            if getattr(module, "rope_type", None) == "dynamic" and module.original_max_seq_len >= context_length:
                module.rope_type = "default"

    def compute_logits(self, operations: Operations) -> torch.Tensor:
        def compute_attention(layer: int, vectors: list[torch.Tensor], *_: object) -> torch.Tensor:
            writes_cache = self.layout.layers[layer].kv_layer == layer
            queries = operations.store_keys(layer, torch.cat(vectors if writes_cache else vectors[:1], 1), None)
            return operations.compute_attention(layer, queries)

        logits: torch.Tensor = self._model(
            operations.inputs["tokens"][None],
            position_ids=operations.inputs["positions"][None],
            logits_to_keep=operations.inputs["logit_indices"],
            use_cache=False,
            attention_callback=compute_attention,
        ).logits[0]
        return logits
