"""The operations of a decoder pass, and their PyTorch implementation. `accel.triton_operations` has the GPU's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from livesub.models.decoding.attention_replay import build_causal_mask, replay_attention
from livesub.models.decoding.batch import Batch
from livesub.models.decoding.decoding_state import Head
from livesub.models.decoding.kv_cache import CacheLayout, apply_rope

type Projection = Callable[[torch.Tensor], torch.Tensor]

ACTIVATIONS: dict[str, Projection] = {"silu": silu, "gelu_pytorch_tanh": lambda x: gelu(x, approximate="tanh")}


class RmsNorm(NamedTuple):
    weight: torch.Tensor  # float32.
    epsilon: float

    def __call__(self, vectors: torch.Tensor) -> torch.Tensor:
        return rms_norm(vectors.float(), vectors.shape[-1:], None, self.epsilon).mul_(self.weight).to(vectors.dtype)


class Operations(ABC):
    """The state of one pass. Activations are [token, width] before `select_logit_rows`, then [logit row, width]."""

    def __init__(self, layout: CacheLayout, inputs: Mapping[str, torch.Tensor], heads: Sequence[Head]) -> None:
        self.layout, self.inputs, self.heads = layout, inputs, heads
        self.rows_only = False

    def select_logit_rows(self, *activations: torch.Tensor) -> list[torch.Tensor]:
        self.rows_only = True
        return [tensor[self.inputs["logit_indices"]] for tensor in activations]

    def apply_linear(self, linear: Projection, vectors: torch.Tensor) -> torch.Tensor:
        return linear(vectors)

    def apply_gated_linear(
        self, linear: Projection, vectors: torch.Tensor, activation: str, factor: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return activation(gate) * factor. Without `factor`, `linear` produces both, concatenated."""
        gate = linear(vectors)
        if factor is None:
            gate, factor = gate.chunk(2, -1)
        return ACTIVATIONS[activation](gate).mul_(factor)

    def add_residual(
        self,
        hidden: torch.Tensor,
        update: torch.Tensor,
        update_norm: RmsNorm | None,
        output_norm: RmsNorm | None,
        scale: float = 1.0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (hidden + update_norm(update)) * scale, before and after `output_norm`."""
        hidden = hidden + (update_norm(update) if update_norm else update)
        if scale != 1:
            hidden *= scale
        return hidden, output_norm(hidden) if output_norm else hidden

    @abstractmethod
    def store_keys(self, layer: int, vectors: torch.Tensor, norm: RmsNorm | None) -> torch.Tensor:
        """Apply `norm` and RoPE to `vectors`, cache the keys and values, and return the queries.

        `vectors` is [token, query heads + key heads + value heads, dim], or has only the queries if the layer
        reads another layer's cache. `norm` has a row of weights for each of the leading heads that it applies to.
        """

    @abstractmethod
    def compute_attention(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        """Map `queries` [token, head, dim] to [token, head * dim], and capture the weights of `heads`."""


class TorchOperations(Operations):
    def __init__(
        self, layout: CacheLayout, inputs: Mapping[str, torch.Tensor], heads: Sequence[Head], batch: Batch
    ) -> None:
        super().__init__(layout, inputs, heads)
        self._batch = batch
        self._rope: dict[tuple[str, bool], tuple[torch.Tensor, ...]] = {}
        self._masks: dict[tuple[int, int | None, int, bool], torch.Tensor] = {}
        self.attention: list[dict[Head, torch.Tensor]] = [{} for _ in batch.sequences]  # Each [row, key].

    @property
    def _positions(self) -> torch.Tensor:
        return self.inputs["row_positions" if self.rows_only else "positions"]

    def store_keys(self, layer: int, vectors: torch.Tensor, norm: RmsNorm | None) -> torch.Tensor:
        spec = self.layout.layers[layer]
        if norm:
            vectors[:, : len(norm.weight)] = norm(vectors[:, : len(norm.weight)])
        if spec.rope_type:
            if (key := (spec.rope_type, self.rows_only)) not in self._rope:
                self._rope[key] = self.layout.rope_tables[spec.rope_type][:, self._positions, None].unbind()
            rotated = vectors[:, : spec.head_count + spec.kv_head_count]
            rotated.copy_(apply_rope(rotated, *self._rope[key]))
        if spec.kv_layer == layer:
            entries = vectors[:, spec.head_count :].transpose(0, 1).unflatten(0, (2, -1))
            for sequence, span in zip(self._batch.sequences, self._batch.token_spans, strict=True):
                sequence.cache.get_layer(layer).index_copy_(2, self._positions[span], entries[:, :, span])
        return vectors[:, : spec.head_count]

    def compute_attention(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        spec, batch, outputs = self.layout.layers[layer], self._batch, []
        group_size = spec.head_count // spec.kv_head_count
        # Query heads that share a KV head become rows of one attention problem, which reads its keys once.
        grouped = queries.unflatten(1, (-1, group_size)).transpose(0, 1)
        watched = [head for index, head in self.heads if index == layer]
        for index, span in enumerate(batch.row_spans if self.rows_only else batch.token_spans):
            sequence = batch.sequences[index]
            length = sequence.positions[-1] + 1
            keys, values = sequence.cache.get_layer(spec.kv_layer)[:, None, :, :length]
            if (key := (index, spec.window, group_size, self.rows_only)) not in self._masks:
                mask = build_causal_mask(self._positions[span].repeat_interleave(group_size), length, spec.window)
                self._masks[key] = mask.to(queries.dtype).log_()
            rows = grouped[None, :, span].flatten(2, 3)
            output = scaled_dot_product_attention(rows, keys, values, self._masks[key], scale=spec.scale)
            outputs.append(output[0].unflatten(1, (-1, group_size)).transpose(0, 1))
            if watched and sequence.captures_attention:
                row_span = batch.row_spans[index]
                rows = queries[row_span if self.rows_only else self.inputs["logit_indices"][row_span]]
                positions = self.inputs["row_positions"][row_span]
                for head in watched:
                    self.attention[index][layer, head] = replay_attention(
                        rows[:, head], keys[:, head // group_size], positions, spec.scale, spec.window
                    )
        return torch.cat(outputs).flatten(1)
