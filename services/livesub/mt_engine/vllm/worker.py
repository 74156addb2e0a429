"""vLLM's GPU worker, with query and key capture and a KV cache that leaves memory for other models."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.worker.gpu_worker import Worker

from livesub.models.decoding.decoding_state import AttentionWeights, Head
from livesub.mt_engine.vllm.cache_size import compute_available_bytes, compute_cache_tokens
from livesub.mt_engine.vllm.options import check_attention_backend
from livesub.mt_engine.vllm.qk_capture import KEY_ARGUMENT, QUERY_ARGUMENT, QkCapture, install_capture_hook

MAX_REPLAY_ROWS = 64  # Each row gathers a copy of its keys, so this bounds the memory of a replay.


class QkCaptureWorker(Worker):  # type: ignore[misc]
    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        self.heads: list[Head] = [(layer, head) for layer, head in self.vllm_config.additional_config["heads"]]
        modules = self.compilation_config.static_forward_context
        self._layers = {
            extract_layer_index(name): layer for name, layer in modules.items() if isinstance(layer, Attention)
        }
        for layer_index, _ in self.heads:
            check_attention_backend(self._layers[layer_index].attn_backend.get_name())

    def determine_available_memory(self) -> int:
        """Return the size of the KV cache in bytes."""
        kv_layers = [layer for layer in self._layers.values() if not layer.kv_sharing_target_layer_name]
        itemsize = self.model_config.dtype.itemsize
        kv_bytes = itemsize * sum(2 * layer.num_kv_heads * layer.head_size for layer in kv_layers)  # Per token.
        capture_bytes = itemsize * sum(2 * self._layers[layer].head_size for layer, _ in self.heads)
        available = None
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            gpu_share = self.vllm_config.additional_config["gpu_share"]
            available = compute_available_bytes(total, free, self.model_runner.model_memory_usage, gpu_share)
        stream_count, context_length = self.scheduler_config.max_num_seqs, self.model_config.max_model_len
        self.cache_config.kv_cache_memory_bytes = kv_bytes * compute_cache_tokens(
            stream_count, context_length, self.cache_config.block_size, kv_bytes + capture_bytes, available
        )
        return int(super().determine_available_memory())

    def initialize_from_config(self, config: Any) -> None:
        """vLLM calls this after it has sized the KV cache, and before it captures CUDA graphs."""
        super().initialize_from_config(config)
        group_indices = {
            name: index for index, group in enumerate(config.kv_cache_groups) for name in group.layer_names
        }
        key_buffers: dict[tuple[str, int], torch.Tensor] = {}
        self._captures = []
        for layer_index, head in self.heads:
            layer = self._layers[layer_index]
            kv_layer = self._layers[extract_layer_index(layer.kv_sharing_target_layer_name or layer.layer_name)]
            group_index = group_indices[kv_layer.layer_name]
            slot_count = config.num_blocks * config.kv_cache_groups[group_index].block_size
            kv_head = head // (layer.num_heads // layer.num_kv_heads)
            if (key := (kv_layer.layer_name, kv_head)) not in key_buffers:
                key_buffers[key] = install_capture_hook(
                    kv_layer, KEY_ARGUMENT, kv_head, kv_layer, slot_count, self.device
                )
            queries = install_capture_hook(layer, QUERY_ARGUMENT, head, kv_layer, slot_count, self.device)
            self._captures.append(
                QkCapture(queries, key_buffers[key], group_index, layer.impl.scale, layer.sliding_window)
            )

    @torch.inference_mode()
    def compute_attention(self, query_positions: Mapping[str, range]) -> dict[str, AttentionWeights]:
        """Return [position, head, key] for each request of the last step, replaying all of them in one batch."""
        indices = self.model_runner.req_states.req_id_to_index
        rows = [(indices[vllm_id], position) for vllm_id, span in query_positions.items() for position in span]
        if not rows:
            return {}
        key_count = max(span.stop for span in query_positions.values())
        batches = torch.tensor(rows, device=self.device).split(MAX_REPLAY_ROWS)
        weights = torch.cat([self._replay_rows(batch[:, 0], batch[:, 1], key_count) for batch in batches]).cpu().numpy()
        parts = np.split(weights, list(itertools.accumulate(map(len, query_positions.values())))[:-1])
        return {
            vllm_id: part[..., : span.stop]
            for (vllm_id, span), part in zip(query_positions.items(), parts, strict=True)
        }

    def _replay_rows(self, request_indices: torch.Tensor, positions: torch.Tensor, key_count: int) -> torch.Tensor:
        tables, keys = self.model_runner.block_tables, torch.arange(key_count, device=self.device)
        # Past the end of a request, its table contains stale blocks, which the causal mask excludes.
        slots = [
            table.gpu[request_indices[:, None], keys // size].long() * size + keys % size
            for table, size in zip(tables.block_tables, tables.block_sizes, strict=True)
        ]
        return torch.stack(
            [capture.compute_rows(slots[capture.group_index], positions) for capture in self._captures], 1
        )
