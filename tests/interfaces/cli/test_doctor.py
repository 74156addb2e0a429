"""`livesub doctor`. No test asserts that the machine is faster than real time."""

import re
import shutil

import pytest

from livesub.cli import cuda_checks, doctor
from livesub.config.settings import Settings
from livesub.errors import LivesubError
from livesub.v1.messages_pb2 import Commit
from tests.support.audio_files import decode_audio_file, encode_wav
from tests.support.processes import find_free_port
from tests.support.scripted import ScriptedDraftGenerator, StubModelLoader, create_scripted_container


async def run_checks(capsys, recording=None, **settings):
    """Return each check's status and text, and assert that the command fails if and only if a check does."""
    try:
        await doctor.run_doctor(Settings.load(**settings), recording)
        failed = False
    except LivesubError:
        failed = True
    lines = {line[6:23].strip(): (line[:5].strip(), line[24:]) for line in capsys.readouterr().out.splitlines()}
    assert failed == any(status == "FAIL" for status, _ in lines.values())
    return lines


@pytest.mark.slow
async def test_real_models_are_loaded_checked_and_timed(capsys, tmp_path, nats_server):
    (short := tmp_path / "short.wav").write_bytes(
        encode_wav(decode_audio_file(doctor.CLIP)[: 16 * 3000].tobytes()).read()
    )
    models = {"asr_model": "openai/whisper-tiny", "mt_model": "google-t5/t5-small"}
    results = await run_checks(capsys, str(short), nats=nats_server, device="cpu", threads=1, **models)
    assert re.search(r"up: 3\.0 s of speech into de took", results.pop("pace")[1])
    assert {status for status, _ in results.values()} == {"ok"}
    assert "CPU cores" in results["hardware"][1]
    assert results["NATS"][1] == "JetStream responds; services running: none"
    assert results["recogniser"][1] == "openai/whisper-tiny"
    assert "time warping" in results["aligner"][1]
    assert results["translator en-de"][1].startswith("google-t5/t5-small; self-check passed")


@pytest.mark.slow
async def test_failed_check_does_not_stop_independent_checks(capsys, monkeypatch):
    class FailingModelLoader(StubModelLoader):
        async def get_model(self, source, target):
            if target == "zh":
                raise RuntimeError("out of\nmemory")
            return ScriptedDraftGenerator()

    container = create_scripted_container()
    container.draft_generators = FailingModelLoader(None)
    monkeypatch.setattr(doctor, "ServiceContainer", lambda _: container)
    results = await run_checks(capsys, to="zh,de", device="cpu", nats=f"127.0.0.1:{find_free_port()}")
    assert [(name, status) for name, (status, _) in results.items()] == [
        ("hardware", "ok"),
        ("NATS", "FAIL"),
        ("recogniser", "ok"),
        ("aligner", "ok"),
        ("translator en-zh", "FAIL"),
        ("translator en-de", "ok"),
        ("pace", "skip"),
    ]
    assert "cannot reach NATS" in results["NATS"][1]
    assert "memory" in results["translator en-zh"][1]


@pytest.mark.slow
async def test_pace_is_skipped_for_a_non_english_source_without_a_recording(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "ServiceContainer", lambda _: create_scripted_container(source="fr", to="en"))
    results = await run_checks(capsys, source="fr", device="cpu")
    assert (results["translator fr-en"][0], results["pace"][0]) == ("ok", "skip")


def test_slowest_language_determines_the_pace_result():
    fast, slow = (Commit(lang="de", audio_ms=9000, wall_ms=4500), Commit(lang="zh", audio_ms=2000, wall_ms=2100))
    assert doctor.check_throughput([fast]) == "keeps up: 9.0 s of speech into de took 4.5 s"
    with pytest.raises(LivesubError, match=r"does not keep up: 2\.0 s of speech into zh took 2\.1 s"):
        doctor.check_throughput([fast, slow])
    with pytest.raises(LivesubError, match="nothing was committed"):
        doctor.check_throughput([])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("driver_cuda", "settings", "expected"),
    [
        ((12, 8), {}, {"NVIDIA driver": "FAIL", "C compiler": "FAIL"}),
        ((13, 0), {"cuda_graphs": False, "engine": "torch"}, {"NVIDIA driver": "ok"}),
        ((12, 8), {"device": "cpu"}, {}),
        (None, {}, {}),
    ],
)
async def test_driver_and_compiler_are_checked_only_if_they_would_be_used(
    capsys, monkeypatch, tmp_path, driver_cuda, settings, expected
):
    monkeypatch.setattr(doctor, "ServiceContainer", lambda _: create_scripted_container(source="fr", to="en"))
    monkeypatch.setattr(cuda_checks, "get_driver_cuda_version", lambda: driver_cuda)
    monkeypatch.setattr("torch.version.cuda", "13.2")
    monkeypatch.setenv("CC", str(tmp_path / "missing-cc"))
    results = await run_checks(capsys, source="fr", **settings)
    assert {name: results[name][0] for name in ("NVIDIA driver", "C compiler") if name in results} == expected


def test_driver_must_support_the_major_cuda_version_of_torch():
    assert cuda_checks.check_driver((13, 0), "13.2") == "supports CUDA 13.0; torch is built for 13.2"
    assert "unused" in cuda_checks.check_driver((13, 0), None)
    with pytest.raises(LivesubError, match=r"supports CUDA 12\.9, but torch is built for 13\.2"):
        cuda_checks.check_driver((12, 9), "13.2")


def test_missing_compiler_is_reported(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LivesubError, match="install gcc or clang"):
        cuda_checks.check_c_compiler()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_compiler_check_requires_the_python_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "gcc")
    assert cuda_checks.check_c_compiler() == "gcc builds Python extensions"
    monkeypatch.setattr(cuda_checks.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(LivesubError, match=r"Python\.h"):
        cuda_checks.check_c_compiler()
