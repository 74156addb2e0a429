import pytest

from livesub.errors import UsageError
from livesub.mt_engine.vllm.cache_size import GIB, WORKING_BYTES, compute_available_bytes, compute_cache_tokens

# Gemma-4 E4B. A token needs its KV cache entry, and the capture buffers of eight heads.
WEIGHT_BYTES, TOKEN_BYTES = 14 * GIB, (56 + 12) * 1024


def compute_gemma_tokens(total_gib, used_gib, gpu_share=None):
    free_bytes = (total_gib - used_gib) * GIB - WEIGHT_BYTES
    available_bytes = compute_available_bytes(total_gib * GIB, free_bytes, WEIGHT_BYTES, gpu_share)
    return compute_cache_tokens(32, 1024, 16, TOKEN_BYTES, available_bytes)


def test_default_cache_fits_all_streams_in_half_of_a_40_gib_gpu():
    assert compute_gemma_tokens(40, 8) == compute_gemma_tokens(80, 0) == 32 * 1024 + 16
    assert WEIGHT_BYTES + WORKING_BYTES + compute_gemma_tokens(40, 0) * TOKEN_BYTES < 20 * GIB


def test_cache_is_limited_by_gpu_share_and_free_memory():
    assert compute_gemma_tokens(40, 0, gpu_share=0.45) == compute_gemma_tokens(24, 6) == GIB // TOKEN_BYTES // 16 * 16
    with pytest.raises(UsageError, match=r"needs 1\.1 GiB more"):
        compute_gemma_tokens(40, 0, gpu_share=0.4)
