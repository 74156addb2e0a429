import pytest

from livesub.errors import LivesubError
from livesub.outputs.hls.directory_writer import DirectoryWriter


def test_only_files_that_livesub_wrote_are_replaced_or_deleted(tmp_path):
    (own_playlist := tmp_path / "master.m3u8").write_text("mine")
    (own_segment := tmp_path / "subtitles-fr-1.vtt").write_text("mine")
    with pytest.raises(LivesubError, match=r"master\.m3u8 that livesub did not write"):
        DirectoryWriter(tmp_path).sync_files({"master.m3u8": b"1", "subtitles-de-1.vtt": b"1"})
    assert own_playlist.read_text() == "mine"
    own_playlist.unlink()
    DirectoryWriter(tmp_path).sync_files({"master.m3u8": b"1", "subtitles-de-1.vtt": b"1"})
    successor = DirectoryWriter(tmp_path)
    for number in (2, 3):
        successor.sync_files({"master.m3u8": b"2", f"subtitles-de-{number}.vtt": b"2"})
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"master.m3u8", "subtitles-de-3.vtt", own_segment.name}
