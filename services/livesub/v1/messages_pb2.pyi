from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Session(_message.Message):
    __slots__ = ("id", "source_lang", "target_langs", "policy", "latency", "chunk_ms", "live", "trace", "timed_words", "glossary", "blocklist", "muted_langs", "clears", "removed_langs", "ending", "unmuted_ms", "created_unix_s", "allowed_langs", "has_source_log", "revision")
    class ClearsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class UnmutedMsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_LANG_FIELD_NUMBER: _ClassVar[int]
    TARGET_LANGS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    LATENCY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_MS_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    TIMED_WORDS_FIELD_NUMBER: _ClassVar[int]
    GLOSSARY_FIELD_NUMBER: _ClassVar[int]
    BLOCKLIST_FIELD_NUMBER: _ClassVar[int]
    MUTED_LANGS_FIELD_NUMBER: _ClassVar[int]
    CLEARS_FIELD_NUMBER: _ClassVar[int]
    REMOVED_LANGS_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    UNMUTED_MS_FIELD_NUMBER: _ClassVar[int]
    CREATED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_LANGS_FIELD_NUMBER: _ClassVar[int]
    HAS_SOURCE_LOG_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    id: str
    source_lang: str
    target_langs: _containers.RepeatedScalarFieldContainer[str]
    policy: str
    latency: str
    chunk_ms: int
    live: bool
    trace: bool
    timed_words: bool
    glossary: _containers.RepeatedCompositeFieldContainer[Term]
    blocklist: _containers.RepeatedScalarFieldContainer[str]
    muted_langs: _containers.RepeatedScalarFieldContainer[str]
    clears: _containers.ScalarMap[str, int]
    removed_langs: _containers.RepeatedScalarFieldContainer[str]
    ending: bool
    unmuted_ms: _containers.ScalarMap[str, int]
    created_unix_s: float
    allowed_langs: _containers.RepeatedScalarFieldContainer[str]
    has_source_log: bool
    revision: int
    def __init__(self, id: _Optional[str] = ..., source_lang: _Optional[str] = ..., target_langs: _Optional[_Iterable[str]] = ..., policy: _Optional[str] = ..., latency: _Optional[str] = ..., chunk_ms: _Optional[int] = ..., live: _Optional[bool] = ..., trace: _Optional[bool] = ..., timed_words: _Optional[bool] = ..., glossary: _Optional[_Iterable[_Union[Term, _Mapping]]] = ..., blocklist: _Optional[_Iterable[str]] = ..., muted_langs: _Optional[_Iterable[str]] = ..., clears: _Optional[_Mapping[str, int]] = ..., removed_langs: _Optional[_Iterable[str]] = ..., ending: _Optional[bool] = ..., unmuted_ms: _Optional[_Mapping[str, int]] = ..., created_unix_s: _Optional[float] = ..., allowed_langs: _Optional[_Iterable[str]] = ..., has_source_log: _Optional[bool] = ..., revision: _Optional[int] = ...) -> None: ...

class Term(_message.Message):
    __slots__ = ("source", "translations")
    class TranslationsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TRANSLATIONS_FIELD_NUMBER: _ClassVar[int]
    source: str
    translations: _containers.ScalarMap[str, str]
    def __init__(self, source: _Optional[str] = ..., translations: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Anchor(_message.Message):
    __slots__ = ("audio_ms", "pts")
    AUDIO_MS_FIELD_NUMBER: _ClassVar[int]
    PTS_FIELD_NUMBER: _ClassVar[int]
    audio_ms: int
    pts: int
    def __init__(self, audio_ms: _Optional[int] = ..., pts: _Optional[int] = ...) -> None: ...

class Owner(_message.Message):
    __slots__ = ("holder",)
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    holder: str
    def __init__(self, holder: _Optional[str] = ...) -> None: ...

class Document(_message.Message):
    __slots__ = ("json", "declared", "is_implicit")
    class DeclaredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    JSON_FIELD_NUMBER: _ClassVar[int]
    DECLARED_FIELD_NUMBER: _ClassVar[int]
    IS_IMPLICIT_FIELD_NUMBER: _ClassVar[int]
    json: str
    declared: _containers.ScalarMap[str, str]
    is_implicit: bool
    def __init__(self, json: _Optional[str] = ..., declared: _Optional[_Mapping[str, str]] = ..., is_implicit: _Optional[bool] = ...) -> None: ...

class AudioChunk(_message.Message):
    __slots__ = ("start_ms", "pcm", "last", "origin_unix_s", "sent_unix_s", "error", "stalled")
    START_MS_FIELD_NUMBER: _ClassVar[int]
    PCM_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    SENT_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    start_ms: int
    pcm: bytes
    last: bool
    origin_unix_s: float
    sent_unix_s: float
    error: str
    stalled: bool
    def __init__(self, start_ms: _Optional[int] = ..., pcm: _Optional[bytes] = ..., last: _Optional[bool] = ..., origin_unix_s: _Optional[float] = ..., sent_unix_s: _Optional[float] = ..., error: _Optional[str] = ..., stalled: _Optional[bool] = ...) -> None: ...

class Word(_message.Message):
    __slots__ = ("text", "start_ms", "end_ms", "doubt")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    END_MS_FIELD_NUMBER: _ClassVar[int]
    DOUBT_FIELD_NUMBER: _ClassVar[int]
    text: str
    start_ms: int
    end_ms: int
    doubt: float
    def __init__(self, text: _Optional[str] = ..., start_ms: _Optional[int] = ..., end_ms: _Optional[int] = ..., doubt: _Optional[float] = ...) -> None: ...

class Sentence(_message.Message):
    __slots__ = ("words", "lang")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedCompositeFieldContainer[Word]
    lang: str
    def __init__(self, words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., lang: _Optional[str] = ...) -> None: ...

class TimedWords(_message.Message):
    __slots__ = ("words", "heard_ms", "ends_sentence", "last")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    HEARD_MS_FIELD_NUMBER: _ClassVar[int]
    ENDS_SENTENCE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedCompositeFieldContainer[Word]
    heard_ms: int
    ends_sentence: bool
    last: bool
    def __init__(self, words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., heard_ms: _Optional[int] = ..., ends_sentence: _Optional[bool] = ..., last: _Optional[bool] = ...) -> None: ...

class Gap(_message.Message):
    __slots__ = ("start_ms", "end_ms", "reason", "lang")
    START_MS_FIELD_NUMBER: _ClassVar[int]
    END_MS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    start_ms: int
    end_ms: int
    reason: str
    lang: str
    def __init__(self, start_ms: _Optional[int] = ..., end_ms: _Optional[int] = ..., reason: _Optional[str] = ..., lang: _Optional[str] = ...) -> None: ...

class Transcript(_message.Message):
    __slots__ = ("seq", "audio_ms", "closed", "open", "stable_words", "last", "origin_unix_s", "gaps", "sent_unix_s", "lang", "error", "checkpoint")
    class Checkpoint(_message.Message):
        __slots__ = ("input_after", "start_ms", "closed", "passed")
        INPUT_AFTER_FIELD_NUMBER: _ClassVar[int]
        START_MS_FIELD_NUMBER: _ClassVar[int]
        CLOSED_FIELD_NUMBER: _ClassVar[int]
        PASSED_FIELD_NUMBER: _ClassVar[int]
        input_after: int
        start_ms: int
        closed: _containers.RepeatedCompositeFieldContainer[Word]
        passed: int
        def __init__(self, input_after: _Optional[int] = ..., start_ms: _Optional[int] = ..., closed: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., passed: _Optional[int] = ...) -> None: ...
    SEQ_FIELD_NUMBER: _ClassVar[int]
    AUDIO_MS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STABLE_WORDS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    SENT_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    seq: int
    audio_ms: int
    closed: _containers.RepeatedCompositeFieldContainer[Sentence]
    open: _containers.RepeatedCompositeFieldContainer[Word]
    stable_words: int
    last: bool
    origin_unix_s: float
    gaps: _containers.RepeatedCompositeFieldContainer[Gap]
    sent_unix_s: float
    lang: str
    error: str
    checkpoint: Transcript.Checkpoint
    def __init__(self, seq: _Optional[int] = ..., audio_ms: _Optional[int] = ..., closed: _Optional[_Iterable[_Union[Sentence, _Mapping]]] = ..., open: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., stable_words: _Optional[int] = ..., last: _Optional[bool] = ..., origin_unix_s: _Optional[float] = ..., gaps: _Optional[_Iterable[_Union[Gap, _Mapping]]] = ..., sent_unix_s: _Optional[float] = ..., lang: _Optional[str] = ..., error: _Optional[str] = ..., checkpoint: _Optional[_Union[Transcript.Checkpoint, _Mapping]] = ...) -> None: ...

class AttentionSlice(_message.Message):
    __slots__ = ("rows", "heads", "columns", "weights")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    heads: int
    columns: int
    weights: bytes
    def __init__(self, rows: _Optional[int] = ..., heads: _Optional[int] = ..., columns: _Optional[int] = ..., weights: _Optional[bytes] = ...) -> None: ...

class AlignRequest(_message.Message):
    __slots__ = ("lang", "words", "start_ms", "end_ms", "attention", "row_words", "pcm", "live")
    LANG_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    END_MS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    ROW_WORDS_FIELD_NUMBER: _ClassVar[int]
    PCM_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    lang: str
    words: _containers.RepeatedScalarFieldContainer[str]
    start_ms: int
    end_ms: int
    attention: AttentionSlice
    row_words: _containers.RepeatedScalarFieldContainer[int]
    pcm: bytes
    live: bool
    def __init__(self, lang: _Optional[str] = ..., words: _Optional[_Iterable[str]] = ..., start_ms: _Optional[int] = ..., end_ms: _Optional[int] = ..., attention: _Optional[_Union[AttentionSlice, _Mapping]] = ..., row_words: _Optional[_Iterable[int]] = ..., pcm: _Optional[bytes] = ..., live: _Optional[bool] = ...) -> None: ...

class Alignment(_message.Message):
    __slots__ = ("words", "estimated")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedCompositeFieldContainer[Word]
    estimated: bool
    def __init__(self, words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., estimated: _Optional[bool] = ...) -> None: ...

class LanguagePair(_message.Message):
    __slots__ = ("source_lang", "target_lang")
    SOURCE_LANG_FIELD_NUMBER: _ClassVar[int]
    TARGET_LANG_FIELD_NUMBER: _ClassVar[int]
    source_lang: str
    target_lang: str
    def __init__(self, source_lang: _Optional[str] = ..., target_lang: _Optional[str] = ...) -> None: ...

class Translator(_message.Message):
    __slots__ = ("model", "call", "has_heads")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    HAS_HEADS_FIELD_NUMBER: _ClassVar[int]
    model: str
    call: str
    has_heads: bool
    def __init__(self, model: _Optional[str] = ..., call: _Optional[str] = ..., has_heads: _Optional[bool] = ...) -> None: ...

class DraftRequest(_message.Message):
    __slots__ = ("stream", "pair", "source", "accepted", "hint", "max_tokens", "repetition_penalty", "whole", "live", "terms", "context")
    class TermsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PAIR_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    stream: str
    pair: LanguagePair
    source: _containers.RepeatedScalarFieldContainer[str]
    accepted: str
    hint: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    repetition_penalty: float
    whole: bool
    live: bool
    terms: _containers.ScalarMap[str, str]
    context: _containers.RepeatedCompositeFieldContainer[TranslatedSentence]
    def __init__(self, stream: _Optional[str] = ..., pair: _Optional[_Union[LanguagePair, _Mapping]] = ..., source: _Optional[_Iterable[str]] = ..., accepted: _Optional[str] = ..., hint: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., whole: _Optional[bool] = ..., live: _Optional[bool] = ..., terms: _Optional[_Mapping[str, str]] = ..., context: _Optional[_Iterable[_Union[TranslatedSentence, _Mapping]]] = ...) -> None: ...

class TranslatedSentence(_message.Message):
    __slots__ = ("source", "target")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    source: str
    target: str
    def __init__(self, source: _Optional[str] = ..., target: _Optional[str] = ...) -> None: ...

class DraftToken(_message.Message):
    __slots__ = ("id", "text", "log_prob")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    id: int
    text: str
    log_prob: float
    def __init__(self, id: _Optional[int] = ..., text: _Optional[str] = ..., log_prob: _Optional[float] = ...) -> None: ...

class Draft(_message.Message):
    __slots__ = ("tokens", "attention", "column_words", "column_is_punctuation", "end", "own_query", "min_source_attention")
    class End(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        GROWING: _ClassVar[Draft.End]
        STOP_TOKEN: _ClassVar[Draft.End]
        TOKEN_LIMIT: _ClassVar[Draft.End]
    GROWING: Draft.End
    STOP_TOKEN: Draft.End
    TOKEN_LIMIT: Draft.End
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    COLUMN_WORDS_FIELD_NUMBER: _ClassVar[int]
    COLUMN_IS_PUNCTUATION_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    OWN_QUERY_FIELD_NUMBER: _ClassVar[int]
    MIN_SOURCE_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[DraftToken]
    attention: AttentionSlice
    column_words: _containers.RepeatedScalarFieldContainer[int]
    column_is_punctuation: _containers.RepeatedScalarFieldContainer[bool]
    end: Draft.End
    own_query: bool
    min_source_attention: float
    def __init__(self, tokens: _Optional[_Iterable[_Union[DraftToken, _Mapping]]] = ..., attention: _Optional[_Union[AttentionSlice, _Mapping]] = ..., column_words: _Optional[_Iterable[int]] = ..., column_is_punctuation: _Optional[_Iterable[bool]] = ..., end: _Optional[_Union[Draft.End, str]] = ..., own_query: _Optional[bool] = ..., min_source_attention: _Optional[float] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("lang", "seq", "text", "audio_ms", "wall_ms", "start_ms", "end_ms", "final", "gap", "last", "error", "clear", "work_ms", "gap_reason", "source_lang", "words", "checkpoint")
    class Checkpoint(_message.Message):
        __slots__ = ("transcript_after", "transcript_seq", "steps", "accepted", "looked_at", "carried", "borrowed", "shown", "covered_ms", "separator", "held", "airing", "clears", "muted", "source_lang", "sealed")
        TRANSCRIPT_AFTER_FIELD_NUMBER: _ClassVar[int]
        TRANSCRIPT_SEQ_FIELD_NUMBER: _ClassVar[int]
        STEPS_FIELD_NUMBER: _ClassVar[int]
        ACCEPTED_FIELD_NUMBER: _ClassVar[int]
        LOOKED_AT_FIELD_NUMBER: _ClassVar[int]
        CARRIED_FIELD_NUMBER: _ClassVar[int]
        BORROWED_FIELD_NUMBER: _ClassVar[int]
        SHOWN_FIELD_NUMBER: _ClassVar[int]
        COVERED_MS_FIELD_NUMBER: _ClassVar[int]
        SEPARATOR_FIELD_NUMBER: _ClassVar[int]
        HELD_FIELD_NUMBER: _ClassVar[int]
        AIRING_FIELD_NUMBER: _ClassVar[int]
        CLEARS_FIELD_NUMBER: _ClassVar[int]
        MUTED_FIELD_NUMBER: _ClassVar[int]
        SOURCE_LANG_FIELD_NUMBER: _ClassVar[int]
        SEALED_FIELD_NUMBER: _ClassVar[int]
        transcript_after: int
        transcript_seq: int
        steps: int
        accepted: str
        looked_at: _containers.RepeatedScalarFieldContainer[int]
        carried: _containers.RepeatedCompositeFieldContainer[Word]
        borrowed: int
        shown: int
        covered_ms: int
        separator: str
        held: str
        airing: bool
        clears: int
        muted: bool
        source_lang: str
        sealed: bytes
        def __init__(self, transcript_after: _Optional[int] = ..., transcript_seq: _Optional[int] = ..., steps: _Optional[int] = ..., accepted: _Optional[str] = ..., looked_at: _Optional[_Iterable[int]] = ..., carried: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., borrowed: _Optional[int] = ..., shown: _Optional[int] = ..., covered_ms: _Optional[int] = ..., separator: _Optional[str] = ..., held: _Optional[str] = ..., airing: _Optional[bool] = ..., clears: _Optional[int] = ..., muted: _Optional[bool] = ..., source_lang: _Optional[str] = ..., sealed: _Optional[bytes] = ...) -> None: ...
    LANG_FIELD_NUMBER: _ClassVar[int]
    SEQ_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    AUDIO_MS_FIELD_NUMBER: _ClassVar[int]
    WALL_MS_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    END_MS_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    WORK_MS_FIELD_NUMBER: _ClassVar[int]
    GAP_REASON_FIELD_NUMBER: _ClassVar[int]
    SOURCE_LANG_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    lang: str
    seq: int
    text: str
    audio_ms: int
    wall_ms: int
    start_ms: int
    end_ms: int
    final: bool
    gap: bool
    last: bool
    error: str
    clear: bool
    work_ms: int
    gap_reason: str
    source_lang: str
    words: _containers.RepeatedCompositeFieldContainer[Word]
    checkpoint: Commit.Checkpoint
    def __init__(self, lang: _Optional[str] = ..., seq: _Optional[int] = ..., text: _Optional[str] = ..., audio_ms: _Optional[int] = ..., wall_ms: _Optional[int] = ..., start_ms: _Optional[int] = ..., end_ms: _Optional[int] = ..., final: _Optional[bool] = ..., gap: _Optional[bool] = ..., last: _Optional[bool] = ..., error: _Optional[str] = ..., clear: _Optional[bool] = ..., work_ms: _Optional[int] = ..., gap_reason: _Optional[str] = ..., source_lang: _Optional[str] = ..., words: _Optional[_Iterable[_Union[Word, _Mapping]]] = ..., checkpoint: _Optional[_Union[Commit.Checkpoint, _Mapping]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("session", "target_lang", "joins", "resumes", "checkpoint_key")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TARGET_LANG_FIELD_NUMBER: _ClassVar[int]
    JOINS_FIELD_NUMBER: _ClassVar[int]
    RESUMES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_KEY_FIELD_NUMBER: _ClassVar[int]
    session: Session
    target_lang: str
    joins: bool
    resumes: bool
    checkpoint_key: bytes
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., target_lang: _Optional[str] = ..., joins: _Optional[bool] = ..., resumes: _Optional[bool] = ..., checkpoint_key: _Optional[bytes] = ...) -> None: ...

class LogEnd(_message.Message):
    __slots__ = ("session_id", "lang", "error")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    lang: str
    error: str
    def __init__(self, session_id: _Optional[str] = ..., lang: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("seq", "verdicts", "commit_seq", "audio_ms", "lang")
    SEQ_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_SEQ_FIELD_NUMBER: _ClassVar[int]
    AUDIO_MS_FIELD_NUMBER: _ClassVar[int]
    LANG_FIELD_NUMBER: _ClassVar[int]
    seq: int
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    commit_seq: int
    audio_ms: int
    lang: str
    def __init__(self, seq: _Optional[int] = ..., verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., commit_seq: _Optional[int] = ..., audio_ms: _Optional[int] = ..., lang: _Optional[str] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("stop_reason", "source", "tokens")
    class Token(_message.Message):
        __slots__ = ("text", "source_word", "committed")
        TEXT_FIELD_NUMBER: _ClassVar[int]
        SOURCE_WORD_FIELD_NUMBER: _ClassVar[int]
        COMMITTED_FIELD_NUMBER: _ClassVar[int]
        text: str
        source_word: str
        committed: bool
        def __init__(self, text: _Optional[str] = ..., source_word: _Optional[str] = ..., committed: _Optional[bool] = ...) -> None: ...
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    stop_reason: str
    source: str
    tokens: _containers.RepeatedCompositeFieldContainer[Verdict.Token]
    def __init__(self, stop_reason: _Optional[str] = ..., source: _Optional[str] = ..., tokens: _Optional[_Iterable[_Union[Verdict.Token, _Mapping]]] = ...) -> None: ...
