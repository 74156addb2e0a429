"""Recomputes a few rows of attention weights from captured queries and cached keys."""

import torch


def build_causal_mask(query_positions: torch.Tensor, key_count: int, window: int | None) -> torch.Tensor:
    """Return [query, key], true where the key is not after the query and is inside the sliding `window`."""
    distance = query_positions[:, None] - torch.arange(key_count, device=query_positions.device)
    return (distance >= 0) & (distance < (window or key_count))


def replay_attention(
    queries: torch.Tensor, keys: torch.Tensor, positions: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor:
    """Return one head's weights [row, key] in float32, normalised over all unmasked keys.

    `queries` is [row, dim] and `keys` is [row or 1, key, dim], from position 0, both after their norm and RoPE.
    """
    logits = (queries.float()[:, None] @ keys.float().mT)[:, 0] * scale
    return logits.masked_fill(~build_causal_mask(positions, keys.shape[1], window), -torch.inf).softmax(-1)
