"""Captures the queries and keys of selected heads, in buffers indexed by the slots of vLLM's paged KV cache.

A buffer row has the lifetime of its cache entry, so prefix hits, preemption and rejected speculative tokens need no
bookkeeping. Every architecture passes its queries and keys to vLLM's `Attention` layer after their norm and RoPE.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from livesub.models.decoding.attention_replay import replay_attention

QUERY_ARGUMENT, KEY_ARGUMENT = 0, 1  # Indices among the tensor arguments of an attention back end.


def install_capture_hook(
    layer: Any, argument_index: int, head: int, kv_layer: Any, slot_count: int, device: torch.device
) -> torch.Tensor:
    """Return a buffer [slot, dim] that each pass through `layer` writes to. `kv_layer` owns that layer's KV cache."""
    buffer = torch.zeros(slot_count + 1, layer.head_size, dtype=layer.dtype, device=device)
    original_forward = layer.impl.forward

    # torch.compile does not trace this, but CUDA graphs record it: use only tensor operations, with no host sync.
    def forward(module: Any, *tensors: Any, **options: Any) -> Any:
        if (slots := get_forward_context().slot_mapping.get(kv_layer.layer_name)) is not None:
            vectors = tensors[argument_index][: len(slots), head]
            buffer[slots[: len(vectors)]] = vectors  # Padding has slot -1, which indexes the extra last row.
        return original_forward(module, *tensors, **options)

    layer.impl.forward = forward
    return buffer


@dataclass(frozen=True)
class QkCapture:
    """The buffers of one head."""

    queries: torch.Tensor
    keys: torch.Tensor
    group_index: int  # The KV cache group whose block table applies.
    scale: float
    window: int | None

    def compute_rows(self, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Return the attention [row, key] of the queries at `positions`. `slots` is [row, key]."""
        queries = self.queries[slots.gather(1, positions[:, None])[:, 0]]
        return replay_attention(queries, self.keys[slots], positions, self.scale, self.window)
