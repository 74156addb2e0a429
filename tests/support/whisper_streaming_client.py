"""A client for whisper_streaming's TCP protocol. The server's first target language applies."""

import asyncio
import contextlib


def connect_tcp(server):
    return asyncio.open_connection(*server.tcp_address.rsplit(":", 1))


def parse_lines(output):
    fields = [line.split(" ", 2) for line in output.decode().splitlines()]
    return [(int(start), int(end), text) for start, end, text in fields]


def extract_text(output):
    return "".join(text for *_, text in parse_lines(output))


async def translate_via_whisper_streaming(server, pcm):
    reader, writer = await connect_tcp(server)
    with contextlib.closing(writer):
        writer.write(pcm)
        writer.write_eof()
        return extract_text(await reader.read())
