"""Keeps a checkpoint's converted weights on disk, one safetensors file per layer."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from livesub.runtime.atomic_file import write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

type Tensors = dict[str, torch.Tensor]


class WeightCache:
    """A file is used only if its format version and its checkpoint's files are unchanged. Otherwise it is replaced."""

    def __init__(self, root: Path, checkpoint: Path) -> None:
        checkpoint = checkpoint.resolve()
        self.directory = root / hashlib.sha256(bytes(checkpoint)).hexdigest()[:16]
        files = [(path.name, path.stat()) for path in sorted(checkpoint.iterdir()) if path.is_file()]
        fingerprint = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
        self._metadata = {"format_version": str(FORMAT_VERSION), "checkpoint": repr(fingerprint)}
        self._is_writable = True

    def get_or_create(self, name: str, convert: Callable[[], Tensors]) -> Tensors:
        """Return the tensors of layer `name`, memory-mapped if they are cached."""
        path = self.directory / f"{name}.safetensors"
        try:
            with safe_open(path, "pt") as file:
                if file.metadata() == self._metadata:
                    return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):
            pass
        tensors = convert()
        try:
            if self._is_writable:
                write_atomically(path, save(tensors, self._metadata))
        except OSError as error:
            self._is_writable = False
            log.warning("cannot write %s (%s), so the weights are converted at every start", path, error.strerror)
        return tensors
