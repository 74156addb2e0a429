from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from tests.vllm import harness

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def gemma_directory(tmp_path_factory):
    return harness.save_tiny_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="session")
def smollm_directory():
    return Path(snapshot_download(harness.SMOLLM, allow_patterns=["*.json", "*.safetensors"]))
