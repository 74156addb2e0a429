"""Settings and data sets with the encodings, line endings and quoting that editors and spreadsheets produce."""

from pathlib import Path

import pytest

from livesub.config.settings import Settings
from livesub.errors import UsageError
from livesub.evaluation.dataset import Dataset
from livesub.text.files import decode_text

SEGMENTS_YAML = "- {wav: 001, offset: 010, duration: 2}\n- {wav: 001, offset: 12.5, duration: 2}\n"


def test_paths_in_a_settings_file_are_relative_to_its_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "etc").mkdir()
    (directory / "local-model").mkdir()
    (directory / "s.toml").write_text("""
        glossary = "terms.csv"
        blocklist = ""
        heads_dir = "~/heads"
        output_dir = "/srv/out"
        asr_model = "openai/whisper-base"
        mt_model = "local-model"
        [[sessions]]
        id = "a"
        feed = { url = "talk.mp4", track = 2 }
        blocklist = "blocked.txt"
        outputs.record = { kind = "file", lang = "de", path = "a.srt" }
        [[sessions]]
        id = "b"
        feed = "srt://127.0.0.1:9000"
    """)
    monkeypatch.chdir(tmp_path)
    settings = Settings.load("etc/s.toml", heads="mine.json")
    assert (settings.glossary, settings.blocklist, settings.heads) == (directory / "terms.csv", None, Path("mine.json"))
    assert settings.output_dir == Path("/srv/out")
    assert (settings.asr_model, settings.mt_model) == ("openai/whisper-base", f"{directory}/local-model")
    a, b = settings.sessions
    assert (a.feed.url, a.blocklist) == (f"{directory}/talk.mp4", f"{directory}/blocked.txt")
    assert (a.outputs["record"].path, b.feed.url) == (f"{directory}/a.srt", "srt://127.0.0.1:9000")
    monkeypatch.delenv("LIVESUB_HEADS_DIR")
    assert Settings.load("etc/s.toml").heads_dir == Path.home() / "heads"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"a." * 5000 + b"a = 1", "line 1 is over 10000 characters", id="long key"),
        (rb'glossary = "lists\new.csv"', "write paths with /"),
        (b'allow_hosts = ["https://cdn.example/"]', "allow_hosts: give name"),
    ],
)
def test_malformed_settings_file_is_rejected(tmp_path, content, message):
    (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Settings.load(tmp_path / "s.toml")


def test_variables_are_stripped_of_carriage_returns(monkeypatch):
    monkeypatch.setenv("LIVESUB_MT_MODEL", " google-t5/t5-small\r")
    monkeypatch.setenv("LIVESUB_GLOSSARY", "\r")
    assert (Settings.load().mt_model, Settings.load().glossary) == ("google-t5/t5-small", None)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("OUTPUT_DIR", '"/srv/out"', "LIVESUB_OUTPUT_DIR has quotes"),
        ("ALLOW_HOSTS", "a.example b.example", "separated by commas"),
        ("ALLOW_HOSTS", '["a.example","b.example"]', "separated by commas"),
    ],
)
def test_malformed_variable_is_rejected(monkeypatch, name, value, message):
    monkeypatch.setenv(f"LIVESUB_{name}", value)
    with pytest.raises(UsageError, match=message):
        Settings.load()


def write_and_read_dataset(directory, segments_yaml=SEGMENTS_YAML, reference="Eins.\nZwei.\n", encoding="utf-8-sig"):
    (directory / "ref").mkdir()
    (directory / "audio-segments.yaml").write_text(segments_yaml, encoding)
    (directory / "ref/de.txt").write_text(reference, encoding)
    return (dataset := Dataset(directory)).segments, dataset.read_reference("de")


def test_dataset_values_are_read_literally(tmp_path):
    segments, lines = write_and_read_dataset(tmp_path, reference='"Eins."\r\nDas\u00a0ist es. \r\n\r\n')
    assert (segments[0].wav, segments[0].offset, lines) == ("001", 10, ['"Eins."', "Das\xa0ist es."])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"segments_yaml": SEGMENTS_YAML.replace("12.5", "12,5")}, "entry 2: a number contains a comma"),
        ({"segments_yaml": SEGMENTS_YAML.replace("12.5", "inf")}, "entry 2, offset"),
        ({"segments_yaml": SEGMENTS_YAML + "\t- a"}, "line 3 is not valid YAML"),
        ({"reference": "Zwei.\n"}, "1 lines for 2 segments"),
        ({"reference": 'Eins.\n"Er sagt ""zwei""."\n'}, "spreadsheet's quotes"),
        ({"reference": "Eins.\n\x1b[32mZwei.\n"}, "line 2: .*control character"),
    ],
)
def test_malformed_dataset_is_rejected(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        write_and_read_dataset(tmp_path, **overrides)


@pytest.mark.parametrize(
    ("text", "code_page"),
    [
        ("en,de\r\nroad,Straße\r\ndoor,Tür\r\n", "cp1252"),
        ("zut\r\ncrétin\r\nimbécile\r\n", "cp1252"),
        ("1\n00:00:01,000 --> 00:00:03,000\nIt’s €5 – “cheap”.\n", "cp1252"),
        ("głupi\nżółw\nŁódź\n", "cp1250"),
        ("дурак\nидиот\n", "cp1251"),
        ("en,zh\nmodel,模型\nspeech,语音\n", "gbk"),
    ],
)
def test_text_is_decoded_as_editors_save_it(text, code_page):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", code_page):
        assert decode_text(text.encode(encoding)) == text
