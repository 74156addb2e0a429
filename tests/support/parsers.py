"""Fuzz targets: each parser as a function of a text and a temporary directory, with valid seed texts."""

import asyncio
import contextlib
import json
import os
import threading
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import httpx2
import numpy as np
from fastapi import WebSocketDisconnect

from livesub.config.plans import LayoutOptions, Plan
from livesub.config.settings import Settings
from livesub.config.validation import validate_model
from livesub.evaluation.dataset import Dataset
from livesub.gateway.adapters import openai_realtime, sidecar, simulstream, simulstream_http
from livesub.gateway.adapters.common import receive_json
from livesub.gateway.adapters.resampling import Resampler
from livesub.gateway.adapters.simulstream_session import SimulstreamSession, convert_to_pcm, parse_json
from livesub.gateway.feeds.feed_url import FeedUrl
from livesub.gateway.feeds.hls_reader import PlaylistTracker
from livesub.gateway.feeds.timed_text import read_timed_text
from livesub.gateway.sessions.session_factory import build_session_from_plan
from livesub.mt_engine.calibration import sentence_pairs
from livesub.mt_engine.head_file import HeadFile
from livesub.outputs.hls import playlists
from livesub.subtitles.formats import FORMATS, render_document
from livesub.subtitles.layout import Layout
from livesub.text import words
from livesub.text.blocklist import Blocklist, read_blocklist
from livesub.text.glossary import Glossary, read_glossary
from livesub.text.languages import get_language_name, parse_language, uses_spaces
from livesub.transport.access_restrictions import AccessRestrictions
from livesub.v1.messages_pb2 import Commit

PARSERS = {}
SPEECH = 'Dr. Zoë said: « oui ! » "The speech-model, darn it…" 你是「笨蛋」吗？ שלום <b>1 &amp; 2</b>.'
SEGMENT_LIST = "- {wav: a.wav, offset: 0.5, duration: 2}\n- wav: b.wav\n  offset: 1\n  duration: 3.5\n"
MASTER = """#EXTM3U
#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="en",LANGUAGE="en",DEFAULT=YES,URI="en.m3u8"
#EXT-X-STREAM-INF:BANDWIDTH=800000,RESOLUTION=640x360,CODECS="avc1.4d,mp4a.40.2",AUDIO="a"
low/video.m3u8
"""
MEDIA = """#EXTM3U
#EXT-X-TARGETDURATION:2
#EXT-X-MEDIA-SEQUENCE:7
#EXT-X-DISCONTINUITY-SEQUENCE:1
#EXT-X-MAP:URI="init.mp4",BYTERANGE="700@0"
#EXT-X-PROGRAM-DATE-TIME:2026-01-01T00:00:00.000Z
#EXTINF:2.0,
#EXT-X-BYTERANGE:1000@700
a.m4s
#EXT-X-DISCONTINUITY
#EXT-X-KEY:METHOD=AES-128,URI="key",IV=0x0123
#EXTINF:1.5,title
http://video.example/b.m4s
#EXT-X-ENDLIST
"""
PLAYLIST_URL = "http://video.example/live.m3u8"  # Never contacted.


def register_parser(*seeds):
    def register_function(function):
        PARSERS[function.__name__.removeprefix("fuzz_")] = function, seeds
        return function

    return register_function


def write_input(text, path):
    """A lone surrogate becomes bytes that are not UTF-8."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(errors="surrogatepass"))
    return path


def replace_surrogates(text):
    """Protobuf, WebSockets and the playlists' decoder never produce a lone surrogate."""
    return text.encode(errors="replace").decode()


@register_parser('Title\n\nen,German (de),notes\n"Acme, Inc.",,a\nspeech model,Modell,"b\nc"\n', "sep=;\nZoë\n笨蛋")
def fuzz_glossary(text, _):
    Glossary(read_glossary(text, "en", ["de"])).find_required_terms(words.split_words(SPEECH), "de")


@register_parser('# mild\ndarn*\n"blue moon"\n笨蛋\n', "heck, a$$; f***")
def fuzz_blocklist(text, _):
    assert len(Blocklist(read_blocklist(text)).mask_text(SPEECH)) == len(SPEECH)


@register_parser(SPEECH)
def fuzz_phrases(text, _):
    blocklist = Blocklist(["darn*", "speech model", "笨蛋", "a a a b"])
    assert len(blocklist.mask_text(text)) == len(text) >= blocklist.get_committable_length(text, final=False)


def check_timed_text(text, path):
    starts = [word.start_ms for word in read_timed_text(write_input(text, path))]
    assert starts == sorted(starts)


@register_parser('start,end,word\n0.5,1.25,"Hi,"\n1.25,2,you\n', "0,5\t1\t你好\n1\t0:00:02,5\tthere\n")
def fuzz_timed_table(text, directory):
    check_timed_text(text, directory / "words.csv")


@register_parser(
    "1\n00:00:01,000 --> 00:00:02,500\n<i>Hi</i> {\\an8}you\n\n2\n00:00:03,000 --> 00:00:04,000\n&amp; me\n"
)
def fuzz_subrip(text, directory):
    check_timed_text(text, directory / "cues.srt")


@register_parser("WEBVTT\n\nNOTE a\n\nname\n00:01.000 --> 00:02.500 align:left\n<v Zoë>Hi <00:02.000>you &#38; me\n")
def fuzz_webvtt(text, directory):
    check_timed_text(text, directory / "cues.vtt")


@register_parser(
    "srt://a.example:9000?mode=listener", "https://u:p@a.example:8/x?k=1", "udp://[::1]:5", "rtmp://a.example/k"
)
def fuzz_feed_url(text, _):
    for restrictions in AccessRestrictions(), AccessRestrictions(["a.example", "[::1]"]):
        if url := FeedUrl.parse_source(text, restrictions):
            assert url.name.startswith(url.scheme) and url.is_listener in (True, False)


@register_parser(MASTER, MEDIA)
def fuzz_feed_playlist(text, _):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=MEDIA))
    content = text.encode(errors="surrogatepass")
    with httpx2.Client(transport=transport) as client:
        try:
            PlaylistTracker(client, PLAYLIST_URL, content, "feed", None, threading.Event())
        except OSError as error:  # A `NetworkReader` fails this way; its caller reconnects or reports it.
            assert error.strerror


@register_parser(MASTER)
def fuzz_master_playlist(text, _):
    playlists.MasterPlaylist(replace_surrogates(text), PLAYLIST_URL).render_with_subtitles(["de"]).encode()


@register_parser(MEDIA)
def fuzz_media_playlist(text, _):
    if (playlist := playlists.parse_media_playlist(replace_surrogates(text), PLAYLIST_URL)).segments:
        playlists.render_media_playlist(playlist).encode()


@register_parser("de-DE", "zh_Hans_CN", "Brazilian Portuguese", "srp-Cyrl", "es-419", "français")
def fuzz_language(text, _):
    code = parse_language(text)
    assert get_language_name(code) and uses_spaces(code) in (True, False)


@register_parser(SPEECH, "etc.")
def fuzz_sentences(text, _):
    tokens = words.split_words(text)
    assert "".join(tokens).split() == text.split()
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        words.ends_sentence(token, following)
    words.normalize_continuation("shown", text)


@register_parser("""from = "en"
to = ["de", "fr"]
preset = "paper"
gpu_share = 0.5
heads = "~/heads.json"
mt_model = "own"
allow_hosts = "a.example"
[[sessions]]
id = "a"
feed = { url = "talk.mp4", track = 2 }
outputs.web = { kind = "file", lang = "de", path = "a.srt", rows = 2 }
""")
def fuzz_settings_file(text, directory):
    Settings.load(write_input(text, directory / "livesub.toml"))


@register_parser("TO=de,fr\nPORT=8080\nPOLICY=hold:2\nCUDA_GRAPHS=no\nGLOSSARY=a.csv\nALLOW_HOSTS=*.a.example:80")
def fuzz_variables(text, _):
    pairs = (line.partition("=") for line in replace_surrogates(text).replace("\0", "").split("\n")[:100])
    with mock.patch.dict(os.environ, {f"LIVESUB_{name}": value for name, _, value in pairs}):
        Settings.load()


@register_parser("""{"id": "a", "feed": {"url": "srt://a:1", "track": 1}, "from": "en", "to": ["de"], "chunk_ms": 500,
"policy": "hold:2", "glossary": "en,de\\na,b", "blocklist": "darn",
"outputs": {"web": {"kind": "hls", "playlist": "http://a/b", "delay_s": 6, "columns": 30}}}""")
def fuzz_plan(text, _):
    try:
        values = json.loads(text)
    except ValueError, RecursionError:
        return
    build_session_from_plan(Settings(), validate_model(Plan, values)).SerializeToString()


def read_dataset(segment_list, reference, directory):
    write_input(segment_list, directory / "audio-segments.yaml")
    write_input(reference, directory / "ref/en.txt")
    dataset = Dataset(directory)
    for recording in dataset.recordings:
        dataset.read_timed_words(recording, "en")
    write_input("", directory / "audio/a.wav")
    dataset.get_audio_path(dataset.recordings[0])


@register_parser(SEGMENT_LIST)
def fuzz_segment_list(text, directory):
    read_dataset(text, "One.\nTwo.\n", directory)


@register_parser(f"One.\n{SPEECH}\n")
def fuzz_reference(text, directory):
    read_dataset(SEGMENT_LIST, text, directory)


@register_parser('source\ttarget\nA dog barks .\t"Ein Hund bellt ."\t0-0 1-1 2p2\nIt runs ||| Er läuft\n')
def fuzz_sentence_pairs(text, directory):
    for pair in sentence_pairs.read_pairs(write_input(text, directory / "pairs.tsv"), "en", "de"):
        assert all(end <= len(pair.source) for (_, end), _ in pair.links)


@register_parser(
    '{"format": 1, "model": "m", "pairs": {"en-de": {"query": "own", "heads": [[1, 2]], "scores": [0.5]}}}'
)
def fuzz_head_file(text, directory):
    heads = HeadFile.read_file(write_input(text, directory / "heads.json"))
    assert heads.get_head_set("en", "fr").heads
    heads.validate_shape(4, 4)


@register_parser(f"{SPEECH}|And |more.")
def fuzz_subtitles(text, _):
    parts = replace_surrogates(text).split("|")
    commits = [
        Commit(lang="de", text=part, start_ms=index * 300, end_ms=index * 300 + len(part), final=index % 3 == 2)
        for index, part in enumerate(parts)
    ]
    lang, options = ("de", "zh", "ar")[len(parts) % 3], LayoutOptions(columns=8 + len(parts) % 5 * 10)
    documents = {name: render_document(name, lang, commits, options) for name in FORMATS}
    ElementTree.fromstring(documents["ttml"])
    layout = Layout(lang, options, 1000)
    for commit in commits:
        layout.add_commit(commit)
        assert all(cue.start_ms <= cue.end_ms for cue in layout.pop_cues(commit.start_ms))


class FakeWebSocket:
    """Delivers one message, and then a disconnect."""

    query_params = {}  # noqa: RUF012

    def __init__(self, text):
        self._messages = [
            {"type": "websocket.disconnect"},
            {"type": "websocket.receive", "text": replace_surrogates(text)},
        ]

    async def receive(self):
        return self._messages.pop()

    async def send_json(self, message):
        json.dumps(message, ensure_ascii=False).encode()


@register_parser(
    '{"type": "session.update", "event_id": "e", "session": {"audio": {"output": {"language": "de"},'
    ' "input": {"transcription": {"model": "m"}}}}}',
    '{"type": "session.input_audio_buffer.append", "audio": "AAAAAAAA"}',
)
def fuzz_openai_event(text, _):
    with contextlib.suppress(WebSocketDisconnect):
        pcm = asyncio.run(openai_realtime.RealtimeConnection(None, FakeWebSocket(text))._receive_audio())
        Resampler(openai_realtime.REALTIME_SAMPLE_RATE).push_pcm(pcm or b"")


@register_parser(
    '{"type": "update", "seq": 1, "utterance_id": 2, "words": [["Hi", 0, 1.5], [" you.", null, 9]], "is_final": true}'
)
def fuzz_sidecar_update(text, _):
    async def send_words(timed_words, *_):
        assert all(word.start_ms <= word.end_ms for word in timed_words)

    async def process_update():
        handle = SimpleNamespace(send_words=send_words, wait_for_commits=mock.AsyncMock(return_value=[]))
        await sidecar.UtteranceTracker(handle, "").process_update(
            await receive_json(FakeWebSocket(text), sidecar._UPDATE_SCHEMA)
        )

    asyncio.run(process_update())


@register_parser(
    '{"sample_rate": 8000, "source_lang": "en", "target_lang": "de", "metrics_metadata": {"wav_name": "a"}}'
)
def fuzz_simulstream_control(text, _):
    control = parse_json(simulstream.ControlMessage, replace_surrogates(text))
    SimulstreamSession(SimpleNamespace(settings=Settings())).set_languages(control.source_lang, control.target_lang)
    Resampler(control.sample_rate or 16000).push_pcm(bytes(101))


@register_parser('{"session_id": "a", "waveform": "AAAAPwAAgL8="}')
def fuzz_simulstream_chunk(text, _):
    waveform = parse_json(simulstream_http.ChunkRequest, bytearray(text.encode(errors="surrogatepass"))).waveform
    convert_to_pcm(np.frombuffer(waveform, "<f4", len(waveform) // 4))
