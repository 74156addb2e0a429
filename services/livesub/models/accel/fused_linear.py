"""Runs the projections of one input as a single matrix product, since small products are mostly overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

# In the order in which transformers' decoder layers call them.
PROJECTION_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
MODULE_PREFIXES = ("Llama", "SmolLM3", "Qwen3Attention", "Qwen3MLP", "Gemma3", "Gemma4Text")


def concatenate_linears(linears: Sequence[nn.Linear]) -> nn.Module:
    weight = torch.cat([linear.weight for linear in linears])
    fused = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    fused.weight = nn.Parameter(weight, requires_grad=False)
    return fused


class _FusedLinear(nn.Module):
    """Computes all projections of a group, returns the first, and pushes the others onto `pending_outputs`."""

    def __init__(self, fused: nn.Module, sizes: list[int], pending_outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.fused, self._sizes, self._pending_outputs = fused, sizes, pending_outputs

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        outputs: tuple[torch.Tensor, ...] = self.fused(vectors).split(self._sizes, -1)
        self._pending_outputs[:] = outputs[:0:-1]
        return outputs[0]


class _FusedOutput(nn.Module):
    def __init__(self, pending_outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._pending_outputs = pending_outputs

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self._pending_outputs.pop()


def fuse_projections(model: nn.Module, fuse: Callable[[Sequence[nn.Linear]], nn.Module] = concatenate_linears) -> None:
    """Modify `model` in place, for the architectures whose call order the tests check."""
    for parent in [module for module in model.modules() if type(module).__name__.startswith(MODULE_PREFIXES)]:
        for names in PROJECTION_GROUPS:
            linears = [linear for name in names if type(linear := getattr(parent, name, None)) is nn.Linear]
            if len(linears) == len(names) and all(linear.bias is None for linear in linears):
                pending_outputs: list[torch.Tensor] = []
                sizes = [linear.out_features for linear in linears]
                setattr(parent, names[0], _FusedLinear(fuse(linears), sizes, pending_outputs))
                for name in names[1:]:
                    setattr(parent, name, _FusedOutput(pending_outputs))


def get_fused_projection(parent: nn.Module, *names: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that computes the projections `names`, concatenated, whether or not they were fused."""
    modules = [getattr(parent, name) for name in names]
    if isinstance(modules[0], _FusedLinear):
        return modules[0].fused
    return lambda vectors: torch.cat([module(vectors) for module in modules], -1)
