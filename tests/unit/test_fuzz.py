"""No input makes a parser crash or hang. FUZZ_LONG=1, as `make fuzz` sets it, runs more examples."""

import contextlib
import io
import os
import re
import time

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from livesub.errors import LivesubError
from livesub.outputs.hls.origin_client import read_segment_timestamps
from tests.support.parsers import MASTER, PARSERS

IS_LONG_RUN = bool(os.environ.get("FUZZ_LONG"))
fuzz_settings = settings(
    max_examples=400 if IS_LONG_RUN else 60, suppress_health_check=list(HealthCheck), database=None
)

TOKEN = re.compile(r'"[^"\n]*"|\d+(?:\.\d+)?|\w+|.', re.DOTALL)
NUMBERS = ["0", "-1", "1e999", "-1e300", "nan", "inf", "1,5", "²", "٣", "0x", *("9" * n for n in (10, 19, 400, 5000))]
VALUES = ["null", "true", "[]", "{}", "[[1]]", '""', '"\\ud800"', '"\\u0000"', '"\\UFFFFFFFF"', '"~nobody/a"']
MARKS = [*"\"',;|\t\r\n :.-_*#@/\\[]{}<>&=?!%(«\0\x1b\x1f\x85\xa0\u0301\u200d\u2028\ufeff\ud800\uffffİß语。😀"]
WORDS = ["-->", "```", "sep=", "&#", "xn--", "//[", "en", "auto", "und", "Latn", "&a ", "*a", "!!set "]
FRAGMENTS = st.sampled_from(NUMBERS + VALUES) | st.sampled_from(MARKS + WORDS) | st.text(max_size=4)
MUTATIONS = ["value", "value", "inside", "replace", "insert", "delete", "repeat", "copy line", "drop line", "cut"]


def mutate_text(text, mutation, position, fragment):
    """Mutate one token or line, so that most of the structure stays valid."""
    parts = (text.splitlines(keepends=True) if mutation.endswith("line") else TOKEN.findall(text)) or [""]
    value_indices = [index for index, part in enumerate(parts) if re.match(r'["\d]', part)]
    index = (
        value_indices[position % len(value_indices)]
        if value_indices and mutation in ("value", "inside")
        else position % len(parts)
    )
    original = parts[index]
    parts[index] = {
        "inside": original[: len(original) // 2] + fragment + original[len(original) // 2 :],
        "insert": fragment + original,
        "delete": "",
        "repeat": original * (1200 if len(text) < 2000 else 2),
        "copy line": parts[len(fragment) % len(parts)] + original,
        "drop line": "",
    }.get(mutation, fragment)
    return "".join(parts[: index + 1] if mutation == "cut" else parts)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARSERS)
def test_parser_returns_or_raises_a_one_line_error(name, tmp_path):
    parse, seeds = PARSERS[name]
    for seed in seeds:
        parse(seed, tmp_path)
    mutations = st.tuples(st.sampled_from(MUTATIONS), st.sampled_from(range(256)), FRAGMENTS)

    @fuzz_settings
    @given(st.sampled_from(seeds), st.lists(mutations, min_size=1, max_size=4))
    def check_parser(text, mutations):
        for mutation in mutations:
            text = mutate_text(text, *mutation)
        try:
            parse(text, tmp_path)
        except LivesubError as error:
            assert str(error) and "\n" not in str(error)

    check_parser()


def test_master_playlist_with_unterminated_quote_is_rejected():
    with pytest.raises(LivesubError, match="malformed"):
        PARSERS["master_playlist"][0](MASTER.replace('AUDIO="a"', 'AUDIO="a'), None)


@pytest.mark.parametrize(("format", "options"), [("mpegts", {}), ("mp4", {"movflags": "frag_keyframe+empty_moov"})])
def test_corrupt_segment_yields_timestamps_or_none(format, options):
    with av.open(file := io.BytesIO(), "w", format=format, options=options) as container:
        stream = container.add_stream("aac", rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), "f4"), format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 16000, 16000
        container.mux(stream.encode(frame) + stream.encode())
    segment = file.getvalue()
    assert read_segment_timestamps(segment)
    offsets = st.sampled_from(range(len(segment)))

    @fuzz_settings
    @example([(8, b"\x80")], None)  # An MP4's brand, which becomes metadata that is not UTF-8.
    @given(st.lists(st.tuples(offsets, st.binary(min_size=1, max_size=4)), max_size=8), st.none() | offsets)
    def check_segment(mutations, length):
        data = bytearray(segment)
        for index, fragment in mutations:
            data[index : index + len(fragment)] = fragment
        timestamps = read_segment_timestamps(bytes(data[:length]))
        assert timestamps is None or isinstance(timestamps.feed_pts, int)

    check_segment()


REPEATED_PATTERNS = [*' \n",.<{&1a(\u0301语', "a ", "a\n", "a,", "a.", "1:", "<a ", "{\\", ",A="]


@pytest.mark.skipif(not IS_LONG_RUN, reason="it measures CPU time: run `make fuzz`")
@pytest.mark.parametrize("name", PARSERS)
def test_parse_time_is_linear_in_input_length(name, tmp_path):
    """Insert a repeated pattern into a seed. At four times the length, CPU time may grow at most tenfold."""
    parse, seeds = PARSERS[name]

    def measure_cpu_s(text):
        start_s = time.thread_time()
        with contextlib.suppress(LivesubError):
            parse(text, tmp_path)
        return time.thread_time() - start_s

    def is_superlinear(before, pattern, after):
        def measure_at_size(size):
            return measure_cpu_s(before + pattern * (size // len(pattern)) + after)

        return measure_at_size(3000) > 0.004 and all(
            measure_at_size(12_000) > 10 * measure_at_size(3000) for _ in range(3)
        )

    superlinear = [
        (seed[:index][-20:], pattern)
        for seed in seeds[:2]
        for index in (len(seed) // 3, len(seed) - 3)
        for pattern in REPEATED_PATTERNS
        if is_superlinear(seed[:index], pattern, seed[index:])
    ]
    assert not superlinear
