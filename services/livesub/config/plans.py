"""The declaration of a session: the body of an HTTP or gRPC request, or an entry in the TOML file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from livesub.config.validation import StrictModel, parse_list
from livesub.text.languages import parse_language

MAX_LANGUAGES, MAX_OUTPUTS = 32, 64

# Not `type` aliases, which would become named schemas in the OpenAPI document.
Language = Annotated[str, AfterValidator(parse_language)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Secret = Annotated[str, Field(max_length=4096, repr=False)]


class LayoutOptions(StrictModel):
    """Subtitle layout. An unset option uses the default for the language."""

    style: Literal["roll-up", "block"] | None = Field(default=None, description="Unset: block in files, else roll-up.")
    columns: int | None = Field(default=None, ge=8, le=200)
    rows: int = Field(default=2, ge=1, le=4)
    characters_per_s: float | None = Field(default=None, ge=1, le=100)


class Feed(StrictModel):
    url: Secret
    track: int | None = Field(default=None, ge=1, description="Which audio track, from 1.")
    channel: int | None = Field(default=None, ge=1, description="Which of its channels, from 1. Unset: their mix.")


class HlsOutput(LayoutOptions):
    """Subtitles in every language of the session, beside a video that is packaged elsewhere."""

    kind: Literal["hls"]
    playlist: Secret = Field(description="The video's master or media playlist.")
    delay_s: float = Field(default=6, ge=0, le=120, description="How far the video is held back.")
    folder: str | None = Field(default=None, description="Also write the playlists and segments here.")


class FileOutput(LayoutOptions):
    kind: Literal["file"]
    lang: Language
    path: str = Field(max_length=1024, description="Ends in .srt, .vtt or .ttml.")


class CaptionOutput(LayoutOptions):
    kind: Literal["youtube", "zoom", "obs"]
    lang: Language
    url: Secret
    password: Secret = Field(default="", description="OBS's WebSocket password.")
    delay_s: float = Field(default=0, ge=0, le=120, description="How far the video is behind the feed.")


Output = Annotated[HlsOutput | FileOutput | CaptionOutput, Field(discriminator="kind")]


def _expand_feed_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class Plan(StrictModel):
    """What is left unset takes the server's settings."""

    id: Name | None = None
    feed: Annotated[Feed | None, BeforeValidator(_expand_feed_url)] = Field(
        default=None, description="Or just its URL. Without one, the session waits for audio to be sent."
    )
    source: str = Field(default="", alias="from", max_length=64)
    to: Annotated[list[Language], BeforeValidator(parse_list)] = Field(default=[], max_length=MAX_LANGUAGES)
    policy: str = Field(default="", max_length=64)
    latency: str = Field(default="", max_length=64)
    chunk_ms: int = Field(default=0, ge=0, le=5000)
    live: bool = Field(default=False, description="For sent audio: it comes in real time and cannot wait.")
    realtime: bool = Field(default=False, description="Play a recording at its own pace.")
    timed_words: bool = Field(default=False, description="Its input is the NATS subject livesub.<id>.words.")
    trace: bool = Field(default=False, description="Report each draft to the operator's view.")
    glossary: str = Field(default="", repr=False, description="CSV or TSV. In the TOML file, a path.")
    blocklist: str = Field(default="", repr=False, description="A word or phrase a line. In the TOML file, a path.")
    outputs: dict[Name, Output] = Field(default={}, max_length=MAX_OUTPUTS)
