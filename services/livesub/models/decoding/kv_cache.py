"""One sequence's keys and values, in a buffer that grows with the sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

CAPACITY_STEP = 128  # Positions.


@dataclass(frozen=True)
class LayerSpec:
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    window: int | None
    kv_layer: int  # The layer whose keys and values this layer reads.
    rope_type: str | None = None  # A key of `CacheLayout.rope_tables`.


class LayerGroup(NamedTuple):
    """Layers that have the same KV shape and RoPE, and are adjacent in the buffer."""

    offset: int  # In elements per position.
    layers: list[int]
    spec: LayerSpec


class CacheMove(NamedTuple):
    source: int
    target: int
    length: int


class CacheLayout:
    """A buffer is a sequence of layer groups, each [layer, key or value, KV head, position, dim]."""

    def __init__(
        self, layers: Sequence[LayerSpec], rope_tables: dict[str, torch.Tensor], template: torch.Tensor
    ) -> None:
        self.layers, self.rope_tables, self.template = layers, rope_tables, template  # For its dtype and device.
        members: dict[object, list[int]] = {}
        for index, spec in enumerate(layers):
            if spec.kv_layer == index:
                members.setdefault((spec.kv_head_count, spec.head_dim, spec.rope_type), []).append(index)
        self.groups: list[LayerGroup] = []
        self.offsets: dict[int, int] = {}  # By layer, in elements per position.
        self.width = 0
        for indices in members.values():
            spec = layers[indices[0]]
            self.groups.append(LayerGroup(self.width, indices, spec))
            for index in indices:
                self.offsets[index] = self.width
                self.width += 2 * spec.kv_head_count * spec.head_dim


def apply_rope(vectors: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate `vectors` [..., dim]. The first half of `sin` is negated, as in `CacheLayout.rope_tables`."""
    return (vectors.roll(vectors.shape[-1] // 2, -1) * sin).addcmul_(vectors, cos)


class KVCache:
    def __init__(self, layout: CacheLayout, length: int = 0) -> None:
        self._layout, self.capacity = layout, length + -length % CAPACITY_STEP
        self.buffer = layout.template.new_empty(layout.width * self.capacity)
        self._layers: dict[int, torch.Tensor] = {}

    def reserve_positions(self, length: int) -> None:
        """Grow the buffer to at least `length` positions, keeping its contents."""
        if length > self.capacity:
            grown = KVCache(self._layout, length)
            grown.copy_prefix(self, self.capacity)
            self.buffer, self.capacity, self._layers = grown.buffer, grown.capacity, {}

    def get_layer(self, index: int) -> torch.Tensor:
        """Return a view [key or value, KV head, position, dim]."""
        if not self._layers:
            for group in self._layout.groups:
                self._layers.update(zip(group.layers, self._view_group(group), strict=True))
        return self._layers[index]

    def copy_prefix(self, source: "KVCache", length: int) -> None:
        for group in self._layout.groups if length else ():
            self._view_group(group).narrow(3, 0, length).copy_(source._view_group(group).narrow(3, 0, length))

    def move_positions(self, move: CacheMove) -> None:
        """Move keys and values, and rotate the keys to their new positions. The two ranges may overlap."""
        distance = move.target - move.source
        for group in self._layout.groups:
            tensor = self._view_group(group)
            moved = tensor.narrow(3, move.source, move.length).clone()
            if group.spec.rope_type:
                table = self._layout.rope_tables[group.spec.rope_type]
                cos, sin = table[:, abs(distance)] / table[0, 0]  # The keys already have RoPE's scaling factor.
                moved[:, 0] = apply_rope(moved[:, 0], cos, sin if distance > 0 else -sin)
            tensor.narrow(3, move.target, move.length).copy_(moved)

    def _view_group(self, group: LayerGroup) -> torch.Tensor:
        shape = torch.Size([len(group.layers), 2, group.spec.kv_head_count, self.capacity, group.spec.head_dim])
        return self.buffer.narrow(0, group.offset * self.capacity, shape.numel()).view(shape)
