"""The child process of `SubprocessReader`: copies the stream at $FEED_URL to standard output.

It runs by file path, so it must not import livesub.
"""

import os
import sys

import av

PTS_PERIOD_US = round(2**33 / 90_000 * 1e6)


def copy_bytes(url: str) -> None:
    """Copy without demuxing, so that the content cannot make FFmpeg open another resource."""
    with av.open(url, format="data", container_options={"probesize": "32"}) as source:
        for packet in source.demux():
            sys.stdout.buffer.write(bytes(packet))
            sys.stdout.buffer.flush()


def remux_audio(url: str) -> None:
    """Remux RTP, which has no container, as NUT. NUT rejects negative timestamps, so add one PTS period."""
    input_options = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}
    output_options = {"flush_packets": "1", "output_ts_offset": f"{PTS_PERIOD_US}us", "max_interleave_delta": "100000"}
    with (
        av.open(url, container_options=input_options) as source,
        av.open("pipe:1", "w", format="nut", container_options=output_options) as output,
    ):
        output_tracks = {track.index: output.add_stream_from_template(track) for track in source.streams.audio}
        if not output_tracks:
            sys.exit("it has no audio track")
        for packet in source.demux(source.streams.audio):
            if packet.size and packet.dts is not None:
                packet.stream = output_tracks[packet.stream_index]
                output.mux(packet)


if __name__ == "__main__":
    feed_url = os.environ["FEED_URL"]
    try:
        (remux_audio if feed_url.startswith(("rtsp", "rtp")) else copy_bytes)(feed_url)
    except av.FFmpegError as error:
        sys.exit(error.strerror)  # `str(error)` contains the URL.
