"""A live stream on loopback: ffmpeg sends and packages a talk, and hls.js plays it with subtitles."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import httpx2
import pytest

from livesub.app.server import Server
from tests.support.browser import launch_chromium
from tests.support.credentials import OPERATE, make_auth_headers
from tests.support.file_server import run_file_server
from tests.support.processes import find_free_port

HLS_JS = Path(sys.prefix) / "tools/node_modules/hls.js/dist/hls.min.js"
FPS, FRAME_NUMBER_BITS = 20, 12
_PACKAGER_OPTIONS = {"mpegts": "-hls_segment_options avoid_negative_ts=disabled", "fmp4": "-bsf:a aac_adtstoasc"}

# Records each frame's media time, the frame number in its picture, and the active cues.
_PLAYER_SCRIPT = """async ([url, bits]) => {
    const video = document.body.appendChild(document.createElement("video"));
    const canvas = new OffscreenCanvas(bits * 16, 16).getContext("2d", {willReadFrequently: true});
    const playback = {frames: [], active: [], errors: []};
    const hls = new Hls({startPosition: 0, liveSyncDuration: 600, subtitlePreference: {lang: "de"}});
    hls.on(Hls.Events.ERROR, (_, error) => error.fatal && playback.errors.push(error.details));
    const getTrack = () => [...video.textTracks].find(track => track.mode == "showing");
    const recordFrame = (_, frame) => {
        canvas.drawImage(video, 0, 0);
        let number = 0;
        for (let bit = 0; bit < bits; bit++)
            number |= (canvas.getImageData(bit * 16 + 8, 8, 1, 1).data[0] > 128) << bit;
        playback.frames.push([frame.mediaTime, number]);
        playback.active.push([...(getTrack()?.activeCues ?? [])].map(cue => cue.text));
        video.requestVideoFrameCallback(recordFrame);
    };
    video.requestVideoFrameCallback(recordFrame);
    hls.loadSource(url);
    hls.attachMedia(video);
    video.play();
    while (!video.ended && !playback.errors.length) await new Promise(resolve => setTimeout(resolve, 100));
    return {...playback, cues: [...getTrack().cues].map(cue => [cue.startTime, cue.endTime, cue.text])};
}"""


class SenderRun(NamedTuple):
    """One run of the sender and the packager."""

    talk_offset_s: float
    duration_s: float
    first_timestamp_s: float


def skip_without_tools():
    playwright_browsers = Path.home().glob(".cache/ms-playwright/*")
    has_browser = shutil.which("chromium") or shutil.which("google-chrome") or any(playwright_browsers)
    if not (has_browser and HLS_JS.exists() and "srt" in subprocess.getoutput("ffmpeg -protocols").split()):
        pytest.skip("ffmpeg with SRT, Chromium or hls.js is not installed: run `make tools`")


@contextlib.asynccontextmanager
async def run_ffmpeg(*arguments, **options):
    """Wait for the process after the block, or kill it if the block raises."""
    process = await asyncio.create_subprocess_exec("ffmpeg", "-v", "error", *map(str, arguments), **options)
    try:
        yield
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def send_and_package(audio_path, run, port, directory, segment_type):
    """Each picture shows its frame number in the talk, in binary."""
    bars = f"16+219*mod(floor((N+{round(run.talk_offset_s * FPS)})/pow(2,floor(X/16))),2)"
    picture = f"nullsrc=s={FRAME_NUMBER_BITS * 16}x16:r={FPS},geq=lum='{bars}':cb=128:cr=128"
    feed_url = f"srt://127.0.0.1:{port}?connect_timeout=30000"
    sender = f"""-nostdin -re -f lavfi -i {picture} -re -ss {run.talk_offset_s} -i {audio_path} -map 0 -map 1
        -t {run.duration_s} -c:v libx264 -preset veryfast -pix_fmt yuv420p -g {FPS} -sc_threshold 0 -c:a aac -ar 48000
        -output_ts_offset {run.first_timestamp_s} -f tee [f=mpegts]{feed_url}|[f=mpegts]pipe:1"""
    packager = f"""-copyts -analyzeduration 1000000 -i - -c copy {_PACKAGER_OPTIONS[segment_type]} -muxdelay 0
        -avoid_negative_ts disabled -f hls -hls_time 1 -hls_list_size 200 -hls_segment_type {segment_type}
        -hls_flags append_list+omit_endlist+temp_file {directory}/video.m3u8"""
    read_fd, write_fd = os.pipe()
    async with run_ffmpeg(*sender.split(), stdout=write_fd), run_ffmpeg(*packager.split(), stdin=read_fd):
        os.close(read_fd)
        os.close(write_fd)


async def play_live_stream(container, audio_path, runs, directory, delay_s, segment_type):
    """Return what `_PLAYER_SCRIPT` recorded."""
    port = find_free_port()
    async with (
        Server(container) as server,
        launch_chromium() as browser,
        httpx2.AsyncClient(headers=make_auth_headers(OPERATE), timeout=200) as client,
    ):
        sessions_url = f"http://{server.http_address}/v1/sessions"

        async def send_runs():
            for run in runs:
                await send_and_package(audio_path, run, port, directory, segment_type)
            (await client.post(f"{sessions_url}/talk/end")).raise_for_status()

        with run_file_server(directory) as origin:
            page = await browser.new_page()
            await page.goto(origin.url)
            await page.add_script_tag(path=HLS_JS)
            plan = {
                "id": "talk",
                "feed": {"url": f"srt://127.0.0.1:{port}?mode=listener"},
                "outputs": {"web": {"kind": "hls", "playlist": f"{origin.url}/video.m3u8", "delay_s": delay_s}},
            }
            status = (await client.post(sessions_url, json=plan)).raise_for_status().json()
            master_url = f"{sessions_url}/talk/outputs/web/master.m3u8?token={status['watch_token']}"
            async with asyncio.timeout(120 + sum(run.duration_s for run in runs)), asyncio.TaskGroup() as tasks:
                tasks.create_task(send_runs())
                while (await client.get(master_url)).status_code != 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                return await page.evaluate(_PLAYER_SCRIPT, [master_url, FRAME_NUMBER_BITS])


def convert_to_talk_time(playback, media_s):
    frame_s, frame_number = min(playback["frames"], key=lambda frame: abs(frame[0] - media_s))
    return frame_number / FPS + media_s - frame_s


def list_displayed_words(playback):
    """Return (word, talk time) for each word when it appears. A word that reappears is listed again."""
    displayed, previous_words, previous_end_s = [], [], -1
    for start_s, end_s, text in playback["cues"]:
        words = text.split()
        retained = previous_words if start_s - previous_end_s < 0.01 else []
        while words[: len(retained)] != retained:
            retained = retained[1:]
        displayed += [(word, convert_to_talk_time(playback, start_s)) for word in words[len(retained) :]]
        previous_words, previous_end_s = words, end_s
    return displayed
