"""Captures CUDA graphs, and holds every device-wide operation that could invalidate another thread's capture."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from livesub.models.model_loader import MODEL_LOAD_LOCK

type Tensors = tuple[torch.Tensor, ...]


def release_cached_memory(blocking: bool = True) -> None:
    """Return unused blocks to the driver. Unless `blocking`, do nothing while a model loads or a capture runs."""
    if MODEL_LOAD_LOCK.acquire(blocking):
        try:
            torch.cuda.empty_cache()
        finally:
            MODEL_LOAD_LOCK.release()


def capture_graphs[T](functions: Iterable[Callable[[], T]]) -> list[tuple[torch.cuda.CUDAGraph, T]]:
    """Capture each function with its result, on the current stream, which must not be the default stream.

    The graphs share their memory, so pass the largest first, and read a result before the next replay.
    """
    pool, graphs = torch.cuda.graph_pool_handle(), []
    with MODEL_LOAD_LOCK:
        for function in functions:
            function()  # Compiles kernels and creates library plans, which a capture forbids.
            torch.cuda.current_stream().synchronize()
            release_cached_memory()  # During a capture, the allocator can neither use nor free its cached blocks.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                graphs.append((graph, function()))
            finally:
                graph.capture_end()
    return graphs


class CudaGraphCache:
    """Replays a graph of `function` for captured input shapes, and calls it eagerly for other shapes."""

    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        self._function = function
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Tensors, torch.Tensor]] = {}

    @torch.inference_mode()
    def capture_graphs(self, examples: Iterable[Tensors]) -> None:
        buffers = list(examples)
        graphs = capture_graphs(partial(self._function, *inputs) for inputs in buffers)
        for inputs, (graph, output) in zip(buffers, graphs, strict=True):
            self._graphs[tuple(tensor.shape for tensor in inputs)] = graph, inputs, output

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        if not (captured := self._graphs.get(tuple(tensor.shape for tensor in inputs))):
            return self._function(*inputs)
        graph, buffers, output = captured
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return output.clone()
