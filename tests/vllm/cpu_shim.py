"""Runs the official CUDA wheel of vLLM on a CPU, by replacing four C kernels with torch operations.

The scheduler, prefix cache, model code, sampler and model runner are those that a GPU uses.
"""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from livesub.models.decoding.attention_replay import build_causal_mask
from livesub.mt_engine.vllm.worker import QkCaptureWorker


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    non_padding = (slots[: len(key)] >= 0).nonzero()[:, 0]
    block_size = key_cache.shape[2]
    blocks, offsets = slots[non_padding] // block_size, slots[non_padding] % block_size
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[non_padding], value[non_padding]


def compute_attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    block_size = key_cache.shape[2]
    for index, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[index : index + 2].tolist()
        if start == end or not length:
            continue
        positions = torch.arange(length)
        blocks, offsets = block_table[index].long()[positions // block_size], positions % block_size
        heads_first = [
            tensor.transpose(0, 1)
            for tensor in (query[start:end], key_cache[blocks, :, offsets], value_cache[blocks, :, offsets])
        ]
        mask = build_causal_mask(positions[start - end :], length, sliding_window if sliding_window > 0 else None)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.cpu_topk_topp_exact = lambda *_: None  # Warm-up uses it, and ignores what it samples.
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = compute_attention


class CpuWorker(QkCaptureWorker, CPUWorker):
    pass
