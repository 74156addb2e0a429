import pytest

from livesub.config.settings import Settings
from livesub.errors import UsageError


def test_flags_override_environment_which_overrides_file(tmp_path, monkeypatch):
    (config := tmp_path / "s.toml").write_text('\ufefffrom = "French"\nto = ["it"]\nport = 1\nchunk_ms = 500\n')
    monkeypatch.setenv("LIVESUB_CONFIG", str(config))
    monkeypatch.setenv("LIVESUB_TO", "DE, zh-CN; German,")
    monkeypatch.setenv("LIVESUB_PORT", "2")
    settings = Settings.load(port="3", host=None, latency="HIGH")
    assert (settings.source, settings.to, settings.port, settings.chunk_ms) == ("fr", ["de", "zh"], 3, 500)
    assert (settings.host, settings.latency) == ("127.0.0.1", "high")


def test_unknown_environment_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("LIVESUB_LATENCEY", "low")
    with pytest.raises(UsageError, match="LIVESUB_LATENCEY"):
        Settings.load()
