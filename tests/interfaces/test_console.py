"""The console and the overlay, in Chromium."""

import asyncio
import contextlib
import ssl

import numpy as np
import pytest
from playwright.async_api import expect
from websockets.asyncio.client import connect

from livesub.app.server import Server
from livesub.bus.memory import MemoryBus
from livesub.client import Client, Plan
from tests.support.audio_files import encode_wav
from tests.support.browser import launch_chromium
from tests.support.commit_logs import CommitLogWriter, run_publisher, wait_for_condition
from tests.support.credentials import OPERATE, SEND, TOKENS, create_self_signed_certificate, get_public_key_hash
from tests.support.file_server import run_file_server
from tests.support.scripted import (
    ScriptedDraftGenerator,
    ScriptedRecogniser,
    create_scripted_container,
    synthesize_speech,
)
from tests.support.server import run_server

expect.set_options(timeout=30_000)

pytestmark = pytest.mark.slow

MARKUP = "<script>alert(1)</script> --> <b>"


def write_wav(path, pcm):
    path.write_bytes(encode_wav(pcm).getvalue())
    return path


@contextlib.asynccontextmanager
async def open_page(url, *flags):
    """Yield a page. Fail on a script error, a Content-Security-Policy violation or a request to another host."""
    errors = []
    async with launch_chromium(*flags) as browser:
        page = await browser.new_page(permissions=["clipboard-read", "clipboard-write", "microphone"])
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type != "alert" else errors.append(dialog))
        await page.goto(url)
        yield page
    assert not errors


def find_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


async def copy_link(page, parent, link_name):
    await find_button(parent, f"Copy {link_name}").click()
    await expect(page.locator("#notice")).to_have_text(f"Copied the {link_name}.")
    return await page.evaluate("navigator.clipboard.readText()")


class FixedTextRecogniser(ScriptedRecogniser):
    """Transcribes a fixed text, as the browser alters the sample values that `ScriptedRecogniser` decodes."""

    def __init__(self):
        self.samples = np.zeros(0)
        self._text = np.frombuffer(synthesize_speech(f"say {MARKUP} and so on and on"), "<i2") / 32768
        super().__init__()

    async def transcribe_utterance(self, utterance):
        self.samples = max(self.samples, utterance.samples.copy(), key=len)
        utterance.samples[:] = np.pad(self._text, (0, len(utterance.samples)))[: len(utterance.samples)]
        return await super().transcribe_utterance(utterance)


class LineBreakingDraftGenerator(ScriptedDraftGenerator):
    def translate_words(self, request):
        return [(text.lower().replace("-->", "-->\n-->"), word) for text, word in super().translate_words(request)]


async def test_microphone_is_translated_and_operator_controls_work(tmp_path):
    tone = (8000 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)).astype("<i2")
    microphone = write_wav(tmp_path / "tone.wav", tone.tobytes())
    flags = ("--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}")
    recogniser = FixedTextRecogniser()
    async with (
        Server(create_scripted_container(recogniser, LineBreakingDraftGenerator())) as server,
        open_page(f"http://{server.http_address}/", *flags) as page,
    ):
        await expect(page.get_by_label("Into")).to_have_value("de")
        await page.get_by_label("Into").fill("de, French")
        await find_button(page, "Start").click()
        await page.locator("summary").click()
        german, french = (page.get_by_role("article", name=name) for name in ("German", "French"))
        for card in (german, french):
            await expect(card.get_by_role("log")).to_contain_text("say <script>alert(1)</script> --> --> <b>")
        await expect(german).to_contain_text("lag ")
        await expect(page.locator("#drafts .look").first).not_to_be_empty()
        assert not await page.locator("main script, main b").count()
        spectrum = np.abs(np.fft.rfft(recogniser.samples))
        assert spectrum.argmax() * 16000 / len(recogniser.samples) == pytest.approx(440, abs=10)

        session = await page.locator("#session-id").text_content()
        link = await copy_link(page, german, "overlay link")
        assert link == f"http://{server.http_address}/overlay?session={session}&lang=de"
        await find_button(german, "Clear").click()
        await expect(german).to_contain_text("Screen cleared.")
        await find_button(german, "Mute").click()
        await find_button(german, "Unmute").click()
        await expect(find_button(german, "Mute")).to_be_visible()
        await find_button(french, "Remove").click()
        await expect(french).to_have_count(0)
        await page.get_by_label("Another language").fill("<b>")
        await find_button(page, "Add").click()
        await expect(page.get_by_role("alert")).to_contain_text("unknown language '<b>'")
        await page.get_by_label("Another language").fill("Italian")
        await find_button(page, "Add").click()
        await expect(page.get_by_role("article", name="Italian")).to_be_visible()
        for kind, content in (("glossary", b"en,de\nbus,Bus\n"), ("blocklist", b"darn\n")):
            await page.get_by_label(kind).set_input_files({"name": "a.csv", "mimeType": "text/csv", "buffer": content})
            await expect(page.locator("#notice")).to_have_text(f"The {kind} is now a.csv.")

        await find_button(page, "End session").click()
        await expect(page.locator("#state")).to_have_text("ended")
        await expect(page.locator("#problem")).to_be_hidden()


async def test_dropped_file_is_translated_listed_and_downloaded(tmp_path):
    talk = write_wav(tmp_path / "talk.wav", synthesize_speech("good morning everyone. <900>"))
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "talk.wav"));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
    }"""
    async with Server(create_scripted_container()) as server, open_page(f"http://{server.http_address}/") as page:
        await expect(page.get_by_label("Into")).to_have_value("de")
        await page.evaluate(drop, list(b"not a recording"))
        await expect(page.get_by_role("alert")).not_to_be_empty()
        await page.evaluate(drop, list(talk.read_bytes()))
        await expect(page.locator("#state")).to_have_text("ended")

        await page.goto(f"http://{server.http_address}/")
        await expect(page.locator("#sessions a")).to_have_count(1)
        await page.locator("#sessions a").click()
        await expect(page.get_by_role("log")).to_have_text("GOOD MORNING EVERYONE.")
        async with page.expect_download() as download:
            await find_button(page, "Download").click()
        saved = await download.value
        assert saved.suggested_filename.endswith(".de.srt")
        assert "GOOD MORNING EVERYONE." in (await saved.path()).read_text()


async def test_url_feed_is_translated_and_hls_output_is_added(tmp_path):
    talk = write_wav(tmp_path / "talk.wav", synthesize_speech("good morning everyone. <90000>")).read_bytes()

    async def serve_origin(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            body = talk if b".wav" in await reader.readuntil(b"\r\n\r\n") else b"#EXTM3U\n"
            writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            await writer.drain()

    async with await asyncio.start_server(serve_origin, "127.0.0.1", 0) as files:
        host = f"127.0.0.1:{files.sockets[0].getsockname()[1]}"
        async with (
            Server(create_scripted_container(allow_hosts=[host])) as server,
            open_page(f"http://{server.http_address}/") as page,
        ):
            await expect(page.get_by_label("Into")).to_have_value("de")
            await page.get_by_role("radio", name="URL").check()
            await page.get_by_label("Feed URL").fill(f"http://{host}/talk.wav")
            await find_button(page, "Start").click()
            await expect(page.get_by_role("log")).to_contain_text("GOOD MORNING")
            await page.get_by_label("HLS playlist").fill(f"http://{host}/video.m3u8")
            await find_button(page, "Add HLS").click()
            assert (await copy_link(page, page, "playlist link")).endswith("/outputs/hls/master.m3u8")
            await find_button(page.locator("#outputs"), "Remove").click()
            await expect(page.locator("#outputs li")).to_have_count(0)
            await find_button(page, "End session").click()
            await expect(page.locator("#state")).to_have_text("ended")


async def test_token_is_prompted_and_stored_over_tls_and_links_contain_only_watch_token(tmp_path):
    certificate = create_self_signed_certificate(tmp_path, "console")
    container = create_scripted_container(tls_cert=certificate.cert, tls_key=certificate.key, **TOKENS)
    async with (
        Server(container) as server,
        open_page(
            f"https://{server.http_address}/",
            f"--ignore-certificate-errors-spki-list={get_public_key_hash(certificate)}",
        ) as page,
        Client(server.grpc_address, token=OPERATE, root_certificates=certificate.cert.read_bytes()) as client,
    ):
        for token, hint in (("wrong", "until you close this tab"), (SEND, "was refused"), (OPERATE, "was refused")):
            await expect(page.get_by_role("dialog")).to_contain_text(hint)
            await expect(page.get_by_role("dialog")).to_be_visible()
            await page.get_by_label("Token", exact=True).fill(token)
            async with page.expect_response(lambda reply, token=token: token in str(reply.request.headers)):
                await find_button(page, "Continue").click()
        watch_token = (await client.create(Plan(id="talk"))).watch_token
        await page.goto(f"https://{server.http_address}/?again#talk")
        link = await copy_link(page, page.locator("#languages"), "overlay link")
        await expect(page.get_by_role("dialog")).to_be_hidden()
        assert watch_token in link and OPERATE not in link

        overlay = await page.context.browser.new_page()
        async with overlay.expect_response(lambda reply: "/screens" in reply.url and reply.ok):
            await overlay.goto(link)
        url, ssl_context = (
            f"wss://{server.http_address}/v1/sessions/talk/audio",
            ssl.create_default_context(cafile=certificate.cert),
        )
        async with connect(f"{url}?token={SEND}", ssl=ssl_context) as audio:
            await audio.send(synthesize_speech("Good morning. <2000>"))
            await expect(overlay.locator("#screen")).to_contain_text("GOOD MORNING.")
            await expect(page.get_by_role("log")).to_contain_text("GOOD MORNING.")


async def test_cross_origin_page_is_rejected_unless_allowed(tmp_path):
    attempt = """async (address) => {
        const url = `http://${address}/v1/sessions`, body = JSON.stringify({id: "talk"});
        const headers = {"Content-Type": "application/json"};
        await fetch(`${url}/waiting/end`, {method: "POST", mode: "no-cors"});
        const status = await fetch(url, {method: "POST", headers, body}).then(reply => reply.status, () => 0);
        const socket = new WebSocket(`ws://${address}/simulstream`);
        return [status, await new Promise(done => socket.onopen = socket.onerror = ({type}) => done(type))];
    }"""
    with run_file_server(tmp_path) as origin:
        async with launch_chromium() as browser:
            await (page := await browser.new_page()).goto(origin.url)
            for allowed, outcome, state in (([], [0, "error"], "running"), ([origin.url], [201, "open"], "ended")):
                async with run_server(allow_origins=allowed) as http:
                    await http.post("/v1/sessions", json={"id": "waiting"})
                    assert await page.evaluate(attempt, http.server.http_address) == outcome
                    assert (await http.get("/v1/sessions/waiting")).json()["state"] == state


async def test_overlay_waits_for_session_keeps_word_positions_and_reconnects():
    log, streams = CommitLogWriter(MemoryBus()), []
    first_word = """() => {
        const range = document.createRange(), text = document.querySelector("#screen div").firstChild;
        range.setStart(text, 0), range.setEnd(text, 5);
        return range.getBoundingClientRect().toJSON();
    }"""
    async with contextlib.AsyncExitStack() as browser:
        async with run_publisher(log.bus) as server:
            page = await browser.enter_async_context(
                open_page(f"http://{server.http_address}/overlay?session=talk&lang=de&characters_per_s=1")
            )
            page.on("response", lambda response: "/screens" in response.url and response.ok and streams.append(1))
            lines = page.locator("#screen div")
            await page.wait_for_event("response", lambda response: response.status == 404)
            await log.create_session()
            await wait_for_condition(lambda: streams)
            await log.append_commit("Hallo")
            await expect(lines).to_have_text(["Hallo"])
            before = await page.evaluate(first_word)
            await log.append_commit(f" {MARKUP}\nzweite\r\nZeile")
            await expect(lines).to_have_text([f"Hallo {MARKUP}", "zweite Zeile"])
            assert await page.evaluate(first_word) == before
            assert not await page.locator("#screen div *").count()
            assert await page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgba(0, 0, 0, 0)"
        await expect(lines).to_have_count(0)
        async with run_publisher(log.bus, port=int(server.http_address.rpartition(":")[2])):
            await wait_for_condition(lambda: len(streams) > 1)
            await log.append_commit("Weiter")
            await expect(lines).to_have_text(["Weiter"])
            await log.append_commit(clear=True)
            await expect(lines).to_have_count(0)
