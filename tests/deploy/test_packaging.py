"""The wheel's contents and the pinned versions. `make test-install` installs the wheel and runs it."""

import re
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]


def read_package_files(directory):
    paths = (path for path in (directory / "livesub").rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def test_wheel_built_from_sdist_contains_package_protos_and_licence(tmp_path):
    (sdist_path,) = SdistBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with tarfile.open(sdist_path) as sdist:
        sdist.extractall(tmp_path)
    source_directory = sdist_path.removesuffix(".tar.gz")
    (wheel_path,) = WheelBuilder(source_directory).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel_path) as wheel:
        contents = {name: wheel.read(name) for name in wheel.namelist()}
    package = {name: content for name, content in contents.items() if name.startswith("livesub/")}
    assert package == read_package_files(ROOT / "services") | read_package_files(ROOT / "protos")
    assert {
        "livesub/cli/clip.opus",
        "livesub/gateway/pages/index.html",
        "livesub/models/catalogue.toml",
        "livesub/mt_engine/calibration/sentences.txt",
        "livesub/mt_engine/heads/google-t5--t5-small.json",
        "livesub/v1/api.proto",
    } <= set(package)
    assert f"livesub-{PROJECT['version']}.dist-info/licenses/LICENSE" in contents


@pytest.mark.parametrize(
    ("constraints_file", "extras", "groups", "overridden"),
    [
        ("constraints.txt", ["eval"], ["test", "dev"], []),
        ("requirements/vllm.txt", ["gpu"], ["test"], []),
        ("requirements/qwen-asr.txt", [], ["test", "qwen-asr", "baseline"], ["transformers"]),
    ],
)
def test_constraints_pin_every_dependency_within_its_range(constraints_file, extras, groups, overridden):
    lines = [*PROJECT["dependencies"]]
    lines += [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    lines += [line for group in groups for line in PYPROJECT["dependency-groups"][group] if isinstance(line, str)]
    pins = dict(re.findall(r"(?m)^(\S+)==(\S+)", (ROOT / constraints_file).read_text()))
    for requirement in map(Requirement, lines):
        name = canonicalize_name(requirement.name)
        assert name in pins, "run `make constraints`"
        assert name in overridden or pins[name] in requirement.specifier, "run `make constraints`"


def test_project_and_image_require_the_pinned_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"].startswith(f">={version},")
    assert f"FROM python:{version}-" in (ROOT / "Dockerfile").read_text()
