"""A complete session through the services, including the self-check."""

import functools
import json

import psutil

from livesub import Livesub
from livesub.mt_engine import loading
from tests.support.processes import wait_until_blocking
from tests.vllm import harness

SOURCE_TEXT = "The library opens today."
HEADS = {"query": "predicting", "heads": [[18, 3], [20, 1], [23, 8]]}


async def test_vllm_and_torch_engines_produce_the_same_commits(smollm_directory, tmp_path, monkeypatch, capfd):
    source_path, heads, log_path = tmp_path / "speech.tsv", tmp_path / "heads.json", tmp_path / "log"
    source_path.write_text("".join(f"{n}\t{n + 0.9}\t{word}\n" for n, word in enumerate(SOURCE_TEXT.split())))
    heads.write_text(json.dumps({"format": 1, "model": harness.SMOLLM, "pairs": {"en-de": HEADS}}))
    monkeypatch.setattr(loading, "VllmEngine", functools.partial(harness.SpyEngine, log_path))
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    initial_processes = set(psutil.Process().children(recursive=True))

    commits = {}
    for engine in ("torch", "vllm"):
        options = {"mt_model": str(smollm_directory), "heads": heads, "precision": "float32", "cache_slots": 2}
        async with Livesub(engine=engine, **options) as livesub:
            commits[engine] = [
                (commit.text, commit.audio_ms, commit.final) async for commit in livesub.translate(source_path, "de")
            ]
            new_processes = set(psutil.Process().children(recursive=True)) - initial_processes

    assert commits["vllm"] == commits["torch"]
    assert commits["vllm"][-1][2] and "".join(text for text, *_ in commits["vllm"]).strip()
    assert any(json.loads(line)["cache_hits"] for line in log_path.read_text().splitlines())
    assert new_processes and not set(psutil.Process().children()) - initial_processes
    # The child's multiprocessing resource tracker exits after the child, and init reaps it.
    wait_until_blocking(lambda: not any(process.is_running() for process in new_processes))
    captured = capfd.readouterr()
    assert not captured.out
    assert "library opens" not in captured.err
