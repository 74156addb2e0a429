"""The operations of a decoder pass as Triton kernels. None synchronises with the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from livesub.models.accel import triton_kernels as kernels
from livesub.models.decoding.decoding_state import Head
from livesub.models.decoding.kv_cache import CacheLayout
from livesub.models.decoding.operations import Operations, Projection, RmsNorm

MATRIX_VECTOR_BLOCK = 16384  # Weights per program, including padding.
# Programmatic dependent launch overlaps kernels, which only a GPU can test. Enable it once test_gpu.py passes with it.
USE_PDL = False


def get_attention_tile(layout: CacheLayout) -> tuple[int, int]:
    """Return the query rows and the tokens of one attention program. Large heads leave registers for few rows."""
    group_size = max(spec.head_count // spec.kv_head_count for spec in layout.layers)
    row_count = 64 if max(spec.head_dim for spec in layout.layers) * layout.template.itemsize <= 256 else 16
    row_count = max(row_count, next_power_of_2(group_size))
    return row_count, row_count // group_size


def move_cached_positions(layout: CacheLayout, origin: torch.Tensor, moves: torch.Tensor) -> None:
    for offset, layers, spec in layout.groups:
        table, sin_offset = _get_rope_table(layout, spec.rope_type)
        kernels.move_positions[len(moves), len(layers) * 2 * spec.kv_head_count](
            moves, table, origin, offset, sin_offset, spec.kv_head_count, spec.head_dim,
            next_power_of_2(spec.head_dim), 8,
        )  # fmt: skip


def _get_rope_table(layout: CacheLayout, rope_type: str | None) -> tuple[torch.Tensor | None, int]:
    return (table := layout.rope_tables[rope_type], table.stride(0)) if rope_type else (None, 0)


class TritonOperations(Operations):
    """`inputs` also has the cache offsets, capacities and attention tiles of the tokens and of the logit rows."""

    def __init__(
        self, layout: CacheLayout, inputs: Mapping[str, torch.Tensor], heads: Sequence[Head], context_length: int
    ) -> None:
        super().__init__(layout, inputs, heads)
        self._context_length, self._origin = context_length, inputs["origin"]
        self._tile_rows, _ = get_attention_tile(layout)
        use_pdl = USE_PDL and self._origin.is_cuda and torch.cuda.get_device_capability() >= (9, 0)
        self._options: dict[str, Any] = {"PDL": use_pdl, "launch_pdl": use_pdl}
        shape = len(inputs["logit_indices"]), len(heads), context_length
        self.attention_logits = self._origin.new_empty(shape, dtype=torch.float32)

    def apply_linear(self, linear: Projection, vectors: torch.Tensor) -> torch.Tensor:
        weight = _get_matrix_vector_weight(linear, vectors)
        return linear(vectors) if weight is None else self._multiply_matrix_vector(weight, vectors, len(weight))

    def apply_gated_linear(
        self, linear: Projection, vectors: torch.Tensor, activation: str, factor: torch.Tensor | None = None
    ) -> torch.Tensor:
        if (weight := _get_matrix_vector_weight(linear, vectors)) is not None:
            width = len(weight) // (2 if factor is None else 1)
            return self._multiply_matrix_vector(weight, vectors, width, activation, factor)
        gate = linear(vectors)
        if factor is None:
            gate, factor = gate.chunk(2, -1)
        output, width = gate.new_empty(gate.shape), gate.shape[1]
        kernels.apply_gate[len(gate), cdiv(width, 2048)](
            gate, factor, output, gate.stride(0), factor.stride(0), width, 2048, activation, **self._options
        )
        return output

    def add_residual(
        self,
        hidden: torch.Tensor,
        update: torch.Tensor,
        update_norm: RmsNorm | None,
        output_norm: RmsNorm | None,
        scale: float = 1.0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        output, norm, width = torch.empty_like(hidden), update_norm or output_norm, hidden.shape[1]
        normalised = torch.empty_like(hidden) if output_norm else output
        kernels.add_residual[(len(hidden),)](
            hidden, update, update_norm and update_norm.weight, output_norm and output_norm.weight, output, normalised,
            scale, norm.epsilon if norm else 0.0, width, next_power_of_2(width), num_warps=8, **self._options,
        )  # fmt: skip
        return output, normalised

    def store_keys(self, layer: int, vectors: torch.Tensor, norm: RmsNorm | None) -> torch.Tensor:
        spec = self.layout.layers[layer]
        token_count, head_count, dim = vectors.shape
        queries, padded_dim = vectors.new_empty(token_count, spec.head_count, dim), next_power_of_2(dim)
        table, sin_offset = _get_rope_table(self.layout, spec.rope_type)
        block = max(1, 1024 // padded_dim)
        kernels.store_keys[token_count, cdiv(head_count, block)](
            vectors.contiguous(), norm and norm.weight, table, queries, *self._get_addresses(self.rows_only),
            self.layout.offsets[spec.kv_layer], sin_offset, norm.epsilon if norm else 0.0, spec.head_count,
            (head_count - spec.head_count) // 2, len(norm.weight) if norm else 0, dim, block, padded_dim,
            **self._options,
        )  # fmt: skip
        return queries

    def compute_attention(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        spec, prefix = self.layout.layers[layer], "row_" * self.rows_only
        dim, group_size = spec.head_dim, spec.head_count // spec.kv_head_count
        offset, window = self.layout.offsets[spec.kv_layer], spec.window or self._context_length
        padded_dim, queries = max(16, next_power_of_2(dim)), queries.contiguous()
        for index, (head_layer, head) in enumerate(self.heads):
            if head_layer == layer:
                logits = self.attention_logits[:, index]
                kernels.compute_attention_logits[len(logits), cdiv(self._context_length, 32)](
                    queries[:, head], None if self.rows_only else self.inputs["logit_indices"], logits,
                    *self._get_addresses(rows_only=True), queries.stride(0), logits.stride(0),
                    offset + head // group_size * dim, spec.scale, window, self._context_length, dim, padded_dim, 32,
                    **self._options,
                )  # fmt: skip
        output, tile_starts = torch.empty_like(queries), self.inputs[prefix + "tile_starts"]
        kernels.compute_attention[len(tile_starts), spec.kv_head_count](
            queries, output, *self._get_addresses(self.rows_only), tile_starts, self.inputs[prefix + "tile_lengths"],
            offset, spec.scale, window, spec.kv_head_count, group_size, dim, padded_dim, self._tile_rows,
            max(16, min(64, 32768 // (padded_dim * queries.itemsize))), num_warps=8 if dim > 128 else 4, num_stages=2,
            **self._options,
        )  # fmt: skip
        return output.flatten(1)

    def _get_addresses(self, rows_only: bool) -> list[torch.Tensor]:
        names = "cache_offsets", "capacities", "positions"
        return [self._origin, *(self.inputs["row_" * rows_only + name] for name in names)]

    def _multiply_matrix_vector(
        self,
        weight: torch.Tensor,
        vector: torch.Tensor,
        output_width: int,
        activation: str | None = None,
        factor: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output, padded_width = vector.new_empty(1, output_width), next_power_of_2(weight.shape[1])
        row_count = max(1, min(8, MATRIX_VECTOR_BLOCK // padded_width) // (len(weight) // output_width))
        kernels.multiply_matrix_vector[(cdiv(output_width, row_count),)](
            weight, vector, factor, output, output_width, weight.shape[1], padded_width, row_count, activation,
            num_warps=8, **self._options,
        )  # fmt: skip
        return output


def _get_matrix_vector_weight(linear: Projection, vectors: torch.Tensor) -> torch.Tensor | None:
    """Return the weight if the matrix-vector kernel applies. cuBLAS serves all other products."""
    if len(vectors) == 1 and isinstance(linear, torch.nn.Linear) and linear.bias is None:
        return linear.weight if linear.in_features <= MATRIX_VECTOR_BLOCK else None
    return None
