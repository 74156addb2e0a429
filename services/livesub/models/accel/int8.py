"""8-bit linear layers for x86 CPUs. A row's result depends on neither the other rows nor the thread count."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from livesub.models.accel.fused_linear import concatenate_linears, fuse_projections
from livesub.models.accel.idle_cores import ThreadLimits, set_thread_count, use_idle_cores
from livesub.models.accel.weight_cache import Tensors, WeightCache
from livesub.runtime.thread_executor import ThreadExecutor

# AVX2 kernels add pairs of products in 16 bits, which leaves 7 bits for the activations.
ACTIVATION_MAX, ACTIVATION_ZERO, WEIGHT_MAX = 63, 64, 127
# From the first size, a model runs its products on all idle cores. From the second, it caches its weights on disk.
PARALLEL_PARAMETER_COUNT, LARGE_PARAMETER_COUNT = 200_000_000, 500_000_000

_ROTATION = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5] * 5)  # Hadamard.
BLOCK_SIZE = len(_ROTATION)

type Kernel = Callable[[torch.Tensor], torch.Tensor]  # Its input is in [-1, 1], and may be overwritten.


def is_supported() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


def _rotate_blocks(rows: torch.Tensor) -> torch.Tensor:
    """Spread outliers over their block. Applied to both factors of a product, the rotation cancels out."""
    return (rows.reshape(-1, BLOCK_SIZE) @ _ROTATION).view(rows.shape)


def quantize_weights(weights: Sequence[torch.Tensor]) -> Tensors:
    """Return the concatenated `weights` as int8 `values`, with one of `scales` per output."""
    values, scales = [], []
    for weight in weights:
        for rows in weight.detach().split(64):  # Small enough to stay in the processor's cache.
            rotated = _rotate_blocks(rows.float())
            scales.append(rotated.abs().amax(1).clamp_min(1e-12) / WEIGHT_MAX)
            values.append(rotated.mul_(1 / scales[-1][:, None]).round_().to(torch.int8))
    return {"values": torch.cat(values), "scales": torch.cat(scales)}


def create_fbgemm_kernel(values: torch.Tensor, scales: torch.Tensor) -> Kernel:
    """Deprecated in torch, but the fastest without VNNI, and has the lowest overhead per call."""
    zero_points = torch.zeros(len(scales)).long()
    weight = torch._empty_per_channel_affine_quantized(
        (0, 0), scales=scales, zero_points=zero_points, axis=0, dtype=torch.qint8
    )
    weight.set_(values.untyped_storage(), values.storage_offset(), values.shape, values.stride())  # Avoids a copy.
    packed = torch.ops.quantized.linear_prepack(weight, None)
    # The bare operator, because its Python wrapper costs as much as a small product.
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32._op
    return lambda rows: multiply(rows, 1 / ACTIVATION_MAX, ACTIVATION_ZERO, packed)


def create_onednn_kernel(values: torch.Tensor, scales: torch.Tensor) -> Kernel:
    """The fastest for large matrices with VNNI. The zero point is folded into a bias, so that it is summed once."""
    packed = torch.ops.onednn.qlinear_prepack(values, None)
    scales, zero_points = scales / ACTIVATION_MAX, torch.zeros(len(scales)).long()
    bias = torch.cat([rows.sum(1, dtype=torch.int32) for rows in values.split(64)]) * -ACTIVATION_ZERO * scales

    def multiply(rows: torch.Tensor) -> Any:
        integers = rows.mul_(ACTIVATION_MAX).round_().add_(ACTIVATION_ZERO).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise.default(
            integers, 1.0, 0, packed, scales, zero_points, bias, 1.0, 0, torch.float32, "none", [], ""
        )

    return multiply


class Int8Linear(nn.Module):
    """The concatenated outputs of `linears`, with a scale per input row. Call `pack_weights` before use."""

    weight = None  # T5 inspects this attribute.

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__()
        self._weights = [linear.weight for linear in linears]
        biases = [linear.bias.detach().float() for linear in linears if linear.bias is not None]
        self._bias = torch.cat(biases) if biases else None
        self._thread_limits: ThreadLimits | None = None

    def pack_weights(
        self,
        create_kernel: Callable[..., Kernel] = create_fbgemm_kernel,
        name: str = "",
        cache: WeightCache | None = None,
        thread_limits: ThreadLimits | None = None,
    ) -> None:
        weights, self._weights, self._thread_limits = self._weights, [], thread_limits
        tensors = cache.get_or_create(name, lambda: quantize_weights(weights)) if cache else quantize_weights(weights)
        self._kernel = create_kernel(**tensors)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        rows = _rotate_blocks(rows)
        scales = rows.abs().amax(-1, keepdim=True).clamp_min_(1e-12)
        rows.div_(scales)
        with use_idle_cores(self._thread_limits) if self._thread_limits else nullcontext():
            product = self._kernel(rows)
        return product.mul_(scales) if self._bias is None else torch.addcmul(self._bias, product, scales, out=product)


class _UpcastEmbedding(nn.Module):
    """Leaves the table in the memory-mapped checkpoint, so that only the rows in use are resident."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self._table = embedding.weight.detach()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._table[tokens].float()


def is_batch_invariant(model: nn.Module) -> bool:
    """Whether the products are int8 and choose their own threads, so that all other operations can use one.

    A sequence's result then does not depend on the other sequences in its pass.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | Int8Linear)]
    return all(isinstance(layer, Int8Linear) and layer._thread_limits for layer in layers)


def quantize_model(model: Any, thread_limits: ThreadLimits, cache: WeightCache | None) -> None:
    """Convert the linear layers to int8 and all other weights to float32, in place."""

    def convert_linears(linears: Sequence[nn.Linear]) -> nn.Module:
        return concatenate_linears(linears) if linears[0].in_features % BLOCK_SIZE else Int8Linear(linears)

    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    is_large = parameter_count >= LARGE_PARAMETER_COUNT
    fuse_projections(model, convert_linears)
    embedding: Any = model.get_input_embeddings() if is_large else None
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.in_features % BLOCK_SIZE == 0:
                setattr(parent, name, Int8Linear([child]))
            elif type(child) is nn.Embedding and child is embedding:
                setattr(parent, name, _UpcastEmbedding(child))
    model.float()

    # The output layer is the largest, and goes first so that its temporary copy does not add to the peak memory.
    layers = reversed([(name, module) for name, module in model.named_modules() if isinstance(module, Int8Linear)])
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    is_parallel = is_large or parameter_count >= PARALLEL_PARAMETER_COUNT
    create_kernel = create_onednn_kernel if is_large and has_vnni else create_fbgemm_kernel

    def pack_layers() -> None:
        set_thread_count(1)
        for name, layer in layers:
            layer.pack_weights(create_kernel, name, cache if is_large else None, thread_limits if is_parallel else None)

    with warnings.catch_warnings(action="ignore"):
        executors = [ThreadExecutor("int8", may_hang=True) for _ in range(thread_limits.maximum)]
        for future in [executor.submit_job(pack_layers) for executor in executors]:
            future.result()
