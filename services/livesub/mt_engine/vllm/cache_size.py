"""Sizes vLLM's KV cache."""

from livesub.errors import UsageError

GIB = 2**30
WORKING_BYTES = 3 * GIB  # An estimate for the CUDA context, graphs, activations, logits and attention replay.


def compute_available_bytes(total_bytes: int, free_bytes: int, weight_bytes: int, gpu_share: float | None) -> int:
    """Return the memory for the KV cache and the capture buffers. `free_bytes` is measured with the weights loaded."""
    limit = free_bytes if gpu_share is None else min(free_bytes, int(gpu_share * total_bytes) - weight_bytes)
    return limit - WORKING_BYTES


def compute_cache_tokens(
    stream_count: int, context_length: int, block_size: int, token_bytes: int, available_bytes: int | None
) -> int:
    """Return a full context per stream, limited by `available_bytes`. The rest of the GPU is left to other models."""
    blocks_per_stream = -(-context_length // block_size)
    # vLLM reserves one block.
    max_tokens, min_tokens = ((count * blocks_per_stream + 1) * block_size for count in (stream_count, 1))
    if available_bytes is None:
        return max_tokens
    if (missing := min_tokens * token_bytes - available_bytes) > 0:
        raise UsageError(f"the translator needs {missing / GIB:.1f} GiB more GPU memory: free some, or raise gpu_share")
    return min(max_tokens, available_bytes // token_bytes // block_size * block_size)
