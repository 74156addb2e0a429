from google.protobuf import empty_pb2 as _empty_pb2
from livesub.v1 import messages_pb2 as _messages_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Target(_message.Message):
    __slots__ = ("session_id", "lang")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    lang: str
    def __init__(self, session_id: _Optional[str] = ..., lang: _Optional[str] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("session_id", "text")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    text: str
    def __init__(self, session_id: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("id", "feed", "to", "policy", "latency", "chunk_ms", "live", "realtime", "trace", "glossary", "blocklist", "outputs", "timed_words")
    class Feed(_message.Message):
        __slots__ = ("url", "track", "channel")
        URL_FIELD_NUMBER: _ClassVar[int]
        TRACK_FIELD_NUMBER: _ClassVar[int]
        CHANNEL_FIELD_NUMBER: _ClassVar[int]
        url: str
        track: int
        channel: int
        def __init__(self, url: _Optional[str] = ..., track: _Optional[int] = ..., channel: _Optional[int] = ...) -> None: ...
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Output
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Output, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    LATENCY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_MS_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    REALTIME_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    GLOSSARY_FIELD_NUMBER: _ClassVar[int]
    BLOCKLIST_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMED_WORDS_FIELD_NUMBER: _ClassVar[int]
    id: str
    feed: Plan.Feed
    to: _containers.RepeatedScalarFieldContainer[str]
    policy: str
    latency: str
    chunk_ms: int
    live: bool
    realtime: bool
    trace: bool
    glossary: str
    blocklist: str
    outputs: _containers.MessageMap[str, Output]
    timed_words: bool
    def __init__(self, id: _Optional[str] = ..., feed: _Optional[_Union[Plan.Feed, _Mapping]] = ..., to: _Optional[_Iterable[str]] = ..., policy: _Optional[str] = ..., latency: _Optional[str] = ..., chunk_ms: _Optional[int] = ..., live: _Optional[bool] = ..., realtime: _Optional[bool] = ..., trace: _Optional[bool] = ..., glossary: _Optional[str] = ..., blocklist: _Optional[str] = ..., outputs: _Optional[_Mapping[str, Output]] = ..., timed_words: _Optional[bool] = ..., **kwargs) -> None: ...

class Output(_message.Message):
    __slots__ = ("kind", "lang", "playlist", "folder", "path", "url", "password", "delay_s", "style", "columns", "rows", "characters_per_s")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    PLAYLIST_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    URL_FIELD_NUMBER: _ClassVar[int]
    PASSWORD_FIELD_NUMBER: _ClassVar[int]
    DELAY_S_FIELD_NUMBER: _ClassVar[int]
    STYLE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CHARACTERS_PER_S_FIELD_NUMBER: _ClassVar[int]
    kind: str
    lang: str
    playlist: str
    folder: str
    path: str
    url: str
    password: str
    delay_s: float
    style: str
    columns: int
    rows: int
    characters_per_s: float
    def __init__(self, kind: _Optional[str] = ..., lang: _Optional[str] = ..., playlist: _Optional[str] = ..., folder: _Optional[str] = ..., path: _Optional[str] = ..., url: _Optional[str] = ..., password: _Optional[str] = ..., delay_s: _Optional[float] = ..., style: _Optional[str] = ..., columns: _Optional[int] = ..., rows: _Optional[int] = ..., characters_per_s: _Optional[float] = ...) -> None: ...

class NamedOutput(_message.Message):
    __slots__ = ("session_id", "name", "output")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    name: str
    output: Output
    def __init__(self, session_id: _Optional[str] = ..., name: _Optional[str] = ..., output: _Optional[_Union[Output, _Mapping]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("id", "state", "error", "audio_ms", "feed", "trouble", "languages", "outputs", "watch_token", "glossary_entries", "blocklist_entries")
    class Language(_message.Message):
        __slots__ = ("muted", "seq", "lag_ms", "error")
        MUTED_FIELD_NUMBER: _ClassVar[int]
        SEQ_FIELD_NUMBER: _ClassVar[int]
        LAG_MS_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        muted: bool
        seq: int
        lag_ms: int
        error: str
        def __init__(self, muted: _Optional[bool] = ..., seq: _Optional[int] = ..., lag_ms: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ("kind", "trouble")
        KIND_FIELD_NUMBER: _ClassVar[int]
        TROUBLE_FIELD_NUMBER: _ClassVar[int]
        kind: str
        trouble: str
        def __init__(self, kind: _Optional[str] = ..., trouble: _Optional[str] = ...) -> None: ...
    class LanguagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Language
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Language, _Mapping]] = ...) -> None: ...
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Status.Output
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Status.Output, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    AUDIO_MS_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    LANGUAGES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WATCH_TOKEN_FIELD_NUMBER: _ClassVar[int]
    GLOSSARY_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    BLOCKLIST_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    id: str
    state: str
    error: str
    audio_ms: int
    feed: str
    trouble: str
    languages: _containers.MessageMap[str, Status.Language]
    outputs: _containers.MessageMap[str, Status.Output]
    watch_token: str
    glossary_entries: int
    blocklist_entries: int
    def __init__(self, id: _Optional[str] = ..., state: _Optional[str] = ..., error: _Optional[str] = ..., audio_ms: _Optional[int] = ..., feed: _Optional[str] = ..., trouble: _Optional[str] = ..., languages: _Optional[_Mapping[str, Status.Language]] = ..., outputs: _Optional[_Mapping[str, Status.Output]] = ..., watch_token: _Optional[str] = ..., glossary_entries: _Optional[int] = ..., blocklist_entries: _Optional[int] = ..., **kwargs) -> None: ...

class Statuses(_message.Message):
    __slots__ = ("sessions",)
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    sessions: _containers.RepeatedCompositeFieldContainer[Status]
    def __init__(self, sessions: _Optional[_Iterable[_Union[Status, _Mapping]]] = ...) -> None: ...

class TranscriptRequest(_message.Message):
    __slots__ = ("session_id", "lang", "format", "allow_partial")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ALLOW_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    lang: str
    format: str
    allow_partial: bool
    def __init__(self, session_id: _Optional[str] = ..., lang: _Optional[str] = ..., format: _Optional[str] = ..., allow_partial: _Optional[bool] = ...) -> None: ...

class TranslateRequest(_message.Message):
    __slots__ = ("session", "pcm", "words")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PCM_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    session: _messages_pb2.Session
    pcm: bytes
    words: _messages_pb2.TimedWords
    def __init__(self, session: _Optional[_Union[_messages_pb2.Session, _Mapping]] = ..., pcm: _Optional[bytes] = ..., words: _Optional[_Union[_messages_pb2.TimedWords, _Mapping]] = ...) -> None: ...

class TranslateReply(_message.Message):
    __slots__ = ("session", "commit")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    session: _messages_pb2.Session
    commit: _messages_pb2.Commit
    def __init__(self, session: _Optional[_Union[_messages_pb2.Session, _Mapping]] = ..., commit: _Optional[_Union[_messages_pb2.Commit, _Mapping]] = ...) -> None: ...

class SubscribeRequest(_message.Message):
    __slots__ = ("session_id", "lang", "from_seq")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    FROM_SEQ_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    lang: str
    from_seq: int
    def __init__(self, session_id: _Optional[str] = ..., lang: _Optional[str] = ..., from_seq: _Optional[int] = ...) -> None: ...
