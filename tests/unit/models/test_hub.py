"""Model downloads, against a mock hub on loopback."""

import hashlib
import http.server
import json
import os
import threading

import pytest
from huggingface_hub import constants

from livesub.models import hub
from livesub.models.catalogue import CatalogueEntry, TranslatorEntry, load_catalogue, resolve_entry
from tests.support.processes import find_free_port, run_livesub

COMMIT = "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files` as any repository, or responds with `server.error_status`. A file contains its name."""

    def do_GET(self):
        if self.server.error_status:
            return self.send_error(self.server.error_status)
        if "/tree/" in self.path:
            body = json.dumps(
                [
                    {"type": "file", "path": name, "size": len(name), "oid": compute_hash(name)}
                    for name in self.server.files
                ]
            )
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "some/model", "sha": COMMIT})
        else:
            body = self.path.rpartition("/")[2]
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "ETag": compute_hash(body), "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def compute_hash(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files, server.error_status, server.url = [], None, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("expected", "duplicates"),
    [
        (["model.safetensors"], ["model.fp32-00001-of-00002.safetensors", "pytorch_model.bin", "flax_model.msgpack"]),
        (["model.safetensors"], SHARDS),
        (SHARDS, ["consolidated.safetensors", "model.fp16.safetensors", "original/model.safetensors"]),
        (["weights-1.safetensors", "weights-2.safetensors"], ["pytorch_model.bin"]),
    ],
    ids=["float32 copy", "sharded copy", "unsharded copies", "other names"],
)
def test_only_one_copy_of_the_weights_is_downloaded_and_then_cached(mock_hub, expected, duplicates):
    mock_hub.files = ["config.json", *expected, *duplicates]
    directory = hub.fetch_model(CatalogueEntry(name="some/model"))
    assert sorted(path.name for path in directory.iterdir()) == ["config.json", *expected]
    mock_hub.error_status = 500
    assert hub.fetch_model(CatalogueEntry(name="some/model")) == directory


def test_repository_without_weights_is_unavailable(mock_hub):
    mock_hub.files = ["config.json"]
    with pytest.raises(hub.ModelUnavailableError, match="has no weights named model"):
        hub.fetch_model(CatalogueEntry(name="some/model"))


@pytest.mark.parametrize("status", [401, 403, 404, None])
def test_unavailable_candidate_is_skipped_with_one_log_line(mock_hub, status, monkeypatch, tmp_path, caplog):
    caplog.set_level("INFO", "livesub")
    mock_hub.error_status = status
    if not status:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{find_free_port()}")
    candidates = [CatalogueEntry(name="some/model"), CatalogueEntry(name=str(tmp_path))]
    assert hub.fetch_first_available("translator", candidates, "first choice")[1] == tmp_path
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("livesub")]
    assert "some/model" in line
    assert str(status or "cannot be reached") in line


def test_skipped_gated_model_is_logged_with_access_instructions(mock_hub, tmp_path, caplog):
    caplog.set_level("INFO", "livesub")
    mock_hub.error_status = 401
    gemma = resolve_entry("google/gemma-4-E4B-it", load_catalogue().translator, TranslatorEntry)
    assert (
        hub.fetch_first_available("translator", [gemma, TranslatorEntry(name=str(tmp_path))], "default")[1] == tmp_path
    )
    assert f"401 for {gemma.name}: to get it, accept any terms on its hub page, then set HF_TOKEN" in caplog.text


@pytest.mark.slow
def test_named_model_has_no_fallback(mock_hub, tmp_path):
    mock_hub.error_status = 403
    (path := tmp_path / "words.tsv").write_text("0\t1\tHello\n")
    env = os.environ | {"HF_ENDPOINT": mock_hub.url}
    result = run_livesub("translate", path, "--to", "de", "--mt-model", "some/model", env=env)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "livesub: no translator for en-de: the hub answers 403 for some/model\n"


def test_local_directory_is_identified_by_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "d_model": 512, "d_ff": 2048, "num_layers": 6}')
    entry = resolve_entry(str(tmp_path), load_catalogue().translator, TranslatorEntry)
    assert (entry.name, entry.pairs) == (str(tmp_path), ["en-de", "en-fr"])
