import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from livesub.errors import LivesubError
from livesub.gateway.feeds.timed_text import MAX_BYTES, is_timed_text, read_timed_text
from livesub.v1.messages_pb2 import Word


def build_word(text, start_ms, end_ms):
    return Word(text=text, start_ms=start_ms, end_ms=end_ms)


WORDS = [build_word("Good", 500, 1000), build_word(" day,", 1000, 1500), build_word(" 42", 2000, 2250)]
TIMING_1, TIMING_2 = "00:00:00,500 --> 00:00:01,500", "00:00:02,000 --> 00:00:02,250"


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("timed")

    def write_and_read(content, suffix="tsv"):
        path = directory / f"talk.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_timed_text(path)

    return write_and_read


def test_timed_text_is_detected_by_suffix():
    assert all(map(is_timed_text, ["a.srt", "b/a.VTT", "a.Tsv", "a.csv"]))
    assert not any(map(is_timed_text, ["-", "srt", "a.srt.mp4", "srt://host:9000"]))


@pytest.mark.parametrize(
    "content",
    [
        "0.5\t1\tGood\n1\t1.5\tday,\n2\t2.25\t42\n",
        "0.5\t1.5\tGood  day,\n1.5\t2\t\n2\t2.25\t42",
        "\ufeff0,5;1,5;Good day,\r\n;;\r\n\r\n2;2,25;42\r\n",
        '"0,5","1,5","Good day,"\r"2","2,25","42"\r',
        'My talk, 2024\n\nWord, END (s), Speaker, Start time\n"Good day,", 1.5, A, .5\n42, 2.25, B, 2\n',
        "My talk\n\t0.5\t1.5\tGood day,\t\n\t2\t2.25\t42\t\n",
        "sep=;\nstart_ms;end_ms;text\n500;1500;Good day,\nstart_ms;end_ms;text\n2000;2250;42\n",
        "start\tend\ttext\n500\t1500\tGood day,\n2000\t2250\t42\n",
        "0.5\t1.5\tGood day,\n2\t2.25\t42\n".encode("utf-16"),
        '```\nstart,end,word\ns,s,-\n０．５,1.5,"Good\nday,"\n2,2.25,42\n```\n',
        "0:00:00.5|00:01.500|Good day,\n0:00:02|2.25E+00|42\n",
    ],
)
def test_table_variants_are_parsed(read_content, content):
    assert read_content(content) == read_content(content, "CSV") == WORDS


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("srt", f"1\n{TIMING_1}\nGood\nday,\n\n2\n{TIMING_2}\n42\n"),
        (
            "SRT",
            f"\ufeff1\r\n{TIMING_1}\r\n{{\\an8}}<i>Good</i> <font color=red>day,</font>\r\n2\r\n{TIMING_2}\r\n42",
        ),
        ("vtt", "WEBVTT\n\n0:0:0.500 --> 0:0:1.500\n<v Ann B>Good day,</v>\n\n0:0:2.0 --> 0:0:2.250\n42\n"),
        ("srt", f"{TIMING_2}\n42\n\n{TIMING_1}\nGood day,\n"),
        ("srt", f"1\n\n{TIMING_1}\n\nGood day,\n\n\n2\n\n{TIMING_2}\n\n42\n\n"),
        (
            "vtt",
            (
                "WEBVTT\nKind: captions\n\nSTYLE\n::cue { color: red }\n\n"
                "intro\n00:00.500 --> 00:01.500 align:start\n"
                "<v Ann>Good<00:00:00.900><c.loud>&nbsp;day,</c><00:00:01.400>\n\n"
                "NOTE not\nspoken\n\nsecond cue\n00:02.000 --> 00:02.250\n42\n\nNOTE the end\n"
            ),
        ),
    ],
)
def test_subtitle_variants_are_parsed(read_content, suffix, content):
    assert read_content(content, suffix) == WORDS


@pytest.mark.parametrize("time", ["1,234.5", "1.234,5", "1\u00a0234,5"])
def test_thousands_marks_are_removed(read_content, time):
    assert read_content(f"{time}\t1235\ta") == [build_word("a", 1_234_500, 1_235_000)]


def test_unclosed_quote_does_not_merge_rows(read_content):
    assert [word.text for word in read_content('0\t1\t"Good\n1\t2\tday"\n')] == ['"Good', ' day"']


def test_chinese_rows_join_without_spaces(read_content):
    assert [word.text for word in read_content("0\t1\t你好。\n1\t2\t再见\n")] == ["你", "好。", "再", "见"]


def test_a_cue_ends_where_the_next_one_starts(read_content):
    words = read_content(f"00:00:00,000 --> 00:00:09,000\na b c\n\n{TIMING_2}\nd\n", "srt")
    assert words[2:] == [build_word(" c", 1333, 2000), build_word(" d", 2000, 2250)]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("tsv", "0\t1\ta\n1\tsoon\tb\n", "line 2: 'soon' is not a time; write seconds"),
        ("tsv", "0\t1\ta\nnan\t-2\tb\n", "line 2: 'nan' is not a time"),
        ("tsv", "O.5\t1\ta\n1\t2\tb\n", "line 1: 'O.5.*is not a row"),
        ("tsv", "0 1 a\n1\t2\tb\n", "line 1: '0 1 a' is not a row"),
        ("tsv", "0\t1\ta\n1\t2\n", "line 2: .*is not a row"),
        ("tsv", "start\tduration\tword\n0\t1\ta\n", "line 1: .*header with those three names"),
        ("tsv", "2\t1\ta\n", "line 1: 'a' ends at 1.0 s, before its start"),
        ("tsv", "2\t3\ta\n0\t1\tb\n", "line 2: .*sort the rows"),
        ("tsv", "0.5\t1\ta\n1,234\t1,235\tb\n", "line 2: '1,234' mixes decimal"),
        ("tsv", "start\tend\ttext\n0.5\t2400\tGood day\n", "line 2: .*start_ms"),
        ("tsv", "0\t1\ta\0\n", "line 1: .*control character"),
        ("tsv", "999999999e9\t999999999e9\ta\n", "line 1: .*out of range"),
        ("csv", "0,5,1,5,a\n", "line 1: .*too many cells; quote"),
        ("csv", "0,1,a\n1,2,b,\n", "line 2: .*too many cells; quote"),
        ("csv", "start,end,word\n", "contains no timed words"),
        pytest.param("srt", f"{TIMING_1}\n&#{'9' * 5000};\n", "line 1: .*limit of 2000 characters", id="long cue"),
        ("srt", "", "contains no timed words"),
        ("srt", f"1\n{TIMING_1}\na\n\n2\n00:00:02,000 -> 00:00:03,000\nb\n", "line 6: .*not a cue's timing"),
        ("srt", f"1\nlost\n\n2\n{TIMING_2}\nb\n", "line 2: 'lost' is not a cue's timing"),
        ("vtt", "WEBVTT\n\n00:01.000 --> 00:0x.000\na\n", "line 3: .*not a cue's timing"),
    ],
)
def test_malformed_files_are_rejected(read_content, suffix, content, message):
    with pytest.raises(LivesubError, match=rf"talk\.{suffix}.*{message}"):
        read_content(content, suffix)


def test_missing_and_oversized_files_are_rejected(read_content, tmp_path):
    with pytest.raises(LivesubError, match=r"absent\.srt: No such file"):
        read_timed_text(tmp_path / "absent.srt")
    with pytest.raises(LivesubError, match="limit of 10 MB"):
        read_content(bytes(MAX_BYTES + 1))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    rows=st.lists(st.tuples(st.integers(0, 9000), st.from_regex(r'[a1é][a1é,;|".]{0,6}', fullmatch=True)), min_size=1),
    separator=st.sampled_from("\t;,|"),
    mark=st.sampled_from(".,"),
)
def test_spreadsheet_round_trip(read_content, rows, separator, mark):
    file, expected, start_ms = io.StringIO(), [], 0
    for length, word in rows:
        times = [str(ms / 1000).replace(".", mark) for ms in (start_ms, start_ms + length)]
        csv.writer(file, delimiter=separator).writerow([*times, word])
        expected.append(build_word(" " * bool(expected) + word, start_ms, start_ms + length))
        start_ms += length
    assert read_content(file.getvalue()) == expected


def read_cue_texts(read_content, *texts, suffix="srt"):
    cues = [f"00:00:{index:02},000 --> 00:00:{index + 1:02},000\n{text}\n" for index, text in enumerate(texts)]
    return "".join(word.text for word in read_content("\n".join(cues), suffix))


@pytest.mark.parametrize("suffix", ["srt", "vtt"])
def test_only_markup_is_removed(read_content, suffix):
    for text in ("a < b or c > d", "<b and c>", "the pair {x, y}", "press <Esc>", "?x=1&reg=2", r"D:\New\notes"):
        assert read_cue_texts(read_content, text, suffix=suffix) == text
    marked_up = r"{\pos(1,2)}<B>a</B><br>b\Nc <font face='x y'>d</font> &amp; &#233;"
    assert read_cue_texts(read_content, marked_up, suffix=suffix) == "a b c d & é"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["a b", "a b", "a b\nc d", "c d", "c d\nc d", "c d", "c d\ne"], "a b c d c d e"),
        (["a", "a\nb", "a\nb\nc", "b\nc\nd"], "a b c d"),
        (["we", "we are", "we are here"], "we are here"),
        (["Go!", "Go!", "Go!"], "Go! Go! Go!"),
        (["No.", "No. Never.", "Why?", "Because."], "No. No. Never. Why? Because."),
    ],
)
def test_rolling_captions_are_read_once_and_repetitions_are_kept(read_content, texts, expected):
    assert read_cue_texts(read_content, *texts) == expected
