import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_generated_code_matches_protos(tmp_path):
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos", f"--python_out={tmp_path}", *protos])
    generated = sorted(tmp_path.rglob("*.py"))
    assert len(generated) == len(protos)
    for path in generated:
        assert path.read_text() == (ROOT / "services" / path.relative_to(tmp_path)).read_text(), "run make protos"
