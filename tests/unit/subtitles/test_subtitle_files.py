import io
import random
import subprocess
import sys
import time
import unicodedata
from xml.etree import ElementTree

import pysubs2
import pytest
import webvtt
from hypothesis import given, settings
from hypothesis import strategies as st
from ttconv import model
from ttconv.imsc import reader as imsc_reader
from ttconv.srt import reader as srt_reader
from ttconv.vtt import reader as vtt_reader

from livesub.bus import subjects
from livesub.bus.memory import MemoryBus
from livesub.cli.output import open_output
from livesub.config.plans import FileOutput, LayoutOptions
from livesub.errors import ForbiddenError, UsageError
from livesub.outputs.files import deliver_file
from livesub.outputs.output_context import OutputContext
from livesub.subtitles.formats import create_format, render_document, render_webvtt_cue
from livesub.subtitles.incremental_file_writer import IncrementalFileWriter
from livesub.subtitles.layout import Cue
from livesub.subtitles.line_breaking import normalize_line
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Commit

parametrize_formats = pytest.mark.parametrize("format_name", ["srt", "vtt", "ttml"])


def generate_commits(count, word="wört"):
    for index in range(count):
        times = {"start_ms": index * 400, "end_ms": index * 400 + 400}
        yield Commit(lang="de", seq=index + 1, text=f" {word}{index}", final=index % 11 == 10, **times)


def parse_with_ttconv(format_name, text):
    if format_name == "ttml":
        parsed = imsc_reader.to_model(ElementTree.ElementTree(ElementTree.fromstring(text)))
    else:
        parsed = {"srt": srt_reader, "vtt": vtt_reader}[format_name].to_model(io.StringIO(text))
    return [
        (
            round(cue.get_begin() * 1000) if cue.get_begin() else 0,
            round(cue.get_end() * 1000),
            "".join(
                part.get_text() if isinstance(part, model.Text) else "\n" * isinstance(part, model.Br)
                for part in cue.dfs_iterator()
            ),
        )
        for cue in (parsed.get_body().dfs_iterator() if parsed.get_body() else ())
        if isinstance(cue, model.P)
    ]


def parse_cues(format_name, text):
    """Return (start_ms, end_ms, text) for each cue, using a third-party parser."""
    if format_name == "srt":
        return [(cue.start, cue.end, cue.plaintext) for cue in pysubs2.SSAFile.from_string(text, "srt")]
    if format_name == "vtt":
        return [
            (*(pysubs2.make_time(*timestamp.to_tuple()) for timestamp in (cue.start_time, cue.end_time)), cue.text)
            for cue in webvtt.from_string(text)
        ]
    return parse_with_ttconv(format_name, text)


def get_words(cues):
    return " ".join(text for *_, text in cues).split()


@parametrize_formats
def test_independent_readers_agree_on_times_and_text(format_name, caplog):
    text = render_document(format_name, "de", generate_commits(40), LayoutOptions())
    cues = parse_cues(format_name, text)
    assert cues == parse_with_ttconv(format_name, text)
    assert cues[1] == (4400, 8800, "wört11 wört12 wört13 wört14 wört15 wört16\nwört17 wört18 wört19 wört20 wört21")
    assert get_words(cues) == [commit.text[1:] for commit in generate_commits(40)]
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


MARKUP_FRAGMENTS = [
    *("<script>", "</p>", "<i>", "-->", "{\\an8}", "{b}", "\\N", "&", "&amp;", "&lt", "]]>", "NOTE", "42", "字"),
    *("00:00:01,000", "00:00:02.000", "\n\n", "\r", "\u2028", "\x00", "\x1b", "\uffff", "\u202e", " "),
]


@parametrize_formats
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(MARKUP_FRAGMENTS), max_size=30).map("".join))
def test_markup_in_text_is_escaped(format_name, text):
    def get_letters(text):  # SubRip replaces markup with full-width forms.
        text = unicodedata.normalize("NFKC", text).replace("\u2060", "") if format_name == "srt" else text
        return "".join(text.split())

    document = render_document(format_name, "de", [Commit(text="a " + text, end_ms=9000)], LayoutOptions())
    for cues in (parse_cues(format_name, document), parse_with_ttconv(format_name, document)):
        assert get_letters("".join(get_words(cues))) == get_letters(normalize_line("a" + text))


def test_live_cues_are_aligned_to_the_line_start():
    assert render_webvtt_cue(Cue(3_600_000, 3_601_005, ("a --> <b>", "&")), "7") == (
        "7\n01:00:00.000 --> 01:00:01.005 align:left position:10% size:80%\na --&gt; &lt;b&gt;\n&amp;\n\n"
    )
    assert "align:right position:90%" in render_webvtt_cue(Cue(0, 1, ("\u200fשלום",)), "1")


@parametrize_formats
def test_file_is_complete_after_every_commit_and_rarely_copied(format_name, tmp_path):
    path, commits, copy_count = tmp_path / "out", list(generate_commits(500)), 0
    file, expected = (
        IncrementalFileWriter(path, create_format(format_name, "de", LayoutOptions()), "reject"),
        create_format(format_name, "de", LayoutOptions()),
    )
    finalized_text = expected.render_header()
    for commit in commits:
        inode = path.stat().st_ino
        file.write_commit(commit)
        copy_count += path.stat().st_ino != inode
        finalized_text += expected.render_commit(commit)
        assert path.read_text() == finalized_text + expected.render_tail()
    assert 0 < copy_count < len(commits) / 10
    assert list(tmp_path.iterdir()) == [path]


WRITER_SCRIPT = """
import itertools, os, sys
from livesub.cli.output import open_output
from livesub.v1.messages_pb2 import Commit
with open_output(None, sys.argv[1], ["de"], [], overwrite=True) as write:
    for n in itertools.count():
        write(Commit(lang="de", text=f" wört{n}", start_ms=n * 400, end_ms=n * 400 + 400))
        os.write(1, b".")
"""


@pytest.mark.slow
@parametrize_formats
def test_a_killed_process_leaves_a_valid_file_with_all_committed_text(format_name, tmp_path):
    path = tmp_path / f"out.{format_name}"
    with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, path], stdout=subprocess.PIPE) as writer:
        written_count = len(writer.stdout.read(600))
        time.sleep(random.Random(format_name).uniform(0, 0.03))
        writer.kill()
        written_count += len(writer.stdout.read())
    words = get_words(parse_cues(format_name, path.read_text()))
    assert 600 <= written_count <= len(words) <= written_count + 1
    assert words == [f"wört{index}" for index in range(len(words))]


@parametrize_formats
def test_the_command_line_writes_files_and_standard_output(format_name, tmp_path, capfd):
    for format_option, path, langs in (
        (format_name, None, ["de"]),
        (None, f"{tmp_path}/{{lang}}.{format_name}", ["de", "it"]),
    ):
        with open_output(format_option, path, langs, [], overwrite=False) as write:
            for commit in generate_commits(30):
                write(commit)
    assert (
        capfd.readouterr().out
        == (tmp_path / f"de.{format_name}").read_text()
        == render_document(format_name, "de", generate_commits(30), LayoutOptions())
    )
    assert parse_cues(format_name, (tmp_path / f"it.{format_name}").read_text()) == []
    with (
        pytest.raises(UsageError, match=r"talk\.\{lang\}"),
        open_output(format_name, None, ["de", "it"], [], overwrite=True),
    ):
        pass


async def deliver_commits(output_directory, path, commits, resumed=False):
    bus, commits = MemoryBus(), list(commits)
    for commit in (*commits, Commit(seq=len(commits) + 1, last=True)):
        await bus.append_message(subjects.get_commit_log("s", "de"), commit)
    context = OutputContext(bus, "s", AccessRestrictions([], output_directory), resumed=resumed)
    await deliver_file(context, FileOutput(kind="file", lang="de", path=path))


@parametrize_formats
@pytest.mark.parametrize("written_count", [None, 0, 5, 11, 25, 40])
async def test_a_resumed_output_completes_its_file(format_name, written_count, tmp_path):
    if written_count is not None:
        await deliver_commits(tmp_path, f"a.{format_name}", generate_commits(written_count))
    await deliver_commits(tmp_path, f"a.{format_name}", generate_commits(40), resumed=True)
    assert (tmp_path / f"a.{format_name}").read_text() == render_document(
        format_name, "de", generate_commits(40), LayoutOptions()
    )


@parametrize_formats
@pytest.mark.parametrize(("resumed", "count"), [(False, 30), (True, 30), (True, 2)])
async def test_existing_file_of_another_session_is_not_modified(format_name, resumed, count, tmp_path):
    await deliver_commits(tmp_path, f"a.{format_name}", generate_commits(20, "alt"))
    with pytest.raises(UsageError, match="exists already"):
        await deliver_commits(tmp_path, f"a.{format_name}", generate_commits(count), resumed)
    assert (tmp_path / f"a.{format_name}").read_text() == render_document(
        format_name, "de", generate_commits(20, "alt"), LayoutOptions()
    )


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("a.doc", UsageError, "must end in"),
        ("../a.srt", ForbiddenError, "outside"),
    ],
)
async def test_invalid_path_is_rejected_with_reason(path, error, message, tmp_path):
    with pytest.raises(error, match=message):
        await deliver_commits(tmp_path, path, generate_commits(1))
