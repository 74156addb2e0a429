"""All settings and their defaults. Flags override LIVESUB_* variables, which override the TOML file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from livesub.config.plans import MAX_LANGUAGES, Plan
from livesub.config.sources import read_environment, read_toml
from livesub.config.validation import format_validation_error, parse_list
from livesub.errors import UsageError
from livesub.text.languages import AUTO, parse_language, parse_target_language

PREFIX = "LIVESUB_"

# A preset replaces defaults. The paper's chunk sizes, 850 and 1500 ms, correspond to `latency` low and high.
PRESETS = {
    "paper": {
        "asr_model": "Qwen/Qwen3-ASR-1.7B-hf",
        "aligner_model": "Qwen/Qwen3-ForcedAligner-0.6B-hf",
        "mt_model": "google/gemma-4-E4B-it",
        "policy": "paper",
        "keep_target_cache": False,
    }
}


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "livesub")


def validate_token(token: SecretStr) -> SecretStr:
    """Accept only characters that need no escaping in a header, a query or a path."""
    if not re.fullmatch(r"[A-Za-z0-9._~-]{16,256}", text := token.get_secret_value().strip()):
        raise ValueError("use 16 to 256 letters, digits or . _ ~ -, as from `openssl rand -hex 24`")
    return SecretStr(text)


Token = Annotated[SecretStr, AfterValidator(validate_token)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    preset: Literal["paper"] | None = None

    # Session defaults.
    source: str = Field("en", alias="from")  # Comma-separated.
    to: list[str] = Field([], max_length=MAX_LANGUAGES)
    policy: str = "alignatt"
    latency: Literal["low", "high", "sentence"] = "low"
    chunk_ms: int | None = Field(None, ge=100, le=5000)
    glossary: Path | None = None
    blocklist: Path | None = None

    # Models.
    asr_model: str | None = None
    mt_model: str | None = None
    aligner_model: str | None = None
    heads: Path | None = None
    heads_dir: Path = Field(default_factory=lambda: get_cache_directory() / "heads")
    engine: Literal["torch", "vllm"] | None = None
    asr_backend: Literal["transformers", "qwen-asr"] = "transformers"
    gpu_share: float | None = Field(None, gt=0, le=1)
    device: Literal["cpu", "cuda"] | None = None
    precision: Literal["int8", "bfloat16", "float32"] | None = None
    cuda_graphs: bool = True
    keep_target_cache: bool | None = None  # None: as the catalogue says for the translator.
    threads: int | None = Field(None, ge=1)
    cache_slots: int = Field(32, ge=1)

    # Serving.
    nats: str | None = Field(None, repr=False)
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    grpc_port: int = Field(50051, ge=0, le=65535)
    tcp_port: int | None = Field(None, ge=0, le=65535)
    health_port: int | None = Field(None, ge=0, le=65535)
    simulstream_log: Path | None = None
    allow_hosts: list[str] = []
    output_dir: Path | None = None
    sessions: list[Plan] = []
    max_sessions: int = Field(256, ge=1)
    failover_s: float = Field(600, ge=0)
    model_timeout_s: float = Field(20, gt=0)
    store: Literal["disk", "memory"] = "disk"
    state_dir: Path | None = None
    retention_days: float = Field(7, ge=0)
    nats_replicas: int = Field(1, ge=1, le=5)
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    # Security.
    operate_token: Token | None = None
    operate_token_file: Path | None = None
    send_token: Token | None = None
    watch_key: Token | None = None
    server_names: list[str] = []
    allow_origins: list[str] = []
    tls_cert: Path | None = None
    tls_key: Path | None = None
    nats_creds: Path | None = None
    nats_ca: Path | None = None
    nats_cert: Path | None = None
    nats_key: Path | None = None
    max_subscribers: int = Field(5000, ge=1)
    max_requests_per_s: int = Field(2000, ge=1)
    max_upload_mib: int = Field(2048, ge=1)

    @property
    def source_langs(self) -> list[str]:
        """The languages that may be spoken, or `[AUTO]`."""
        return self.source.split(",")

    @property
    def has_tokens(self) -> bool:
        return bool(self.operate_token or self.operate_token_file or self.send_token or self.watch_key)

    @property
    def has_explicit_model(self) -> bool:
        return bool(self.asr_model or self.aligner_model or self.mt_model or self.heads or self.engine)

    @property
    def preset_overrides(self) -> list[str]:
        """The names of the settings that override the preset."""
        if not self.preset:
            return []
        pinned = {**PRESETS[self.preset], "chunk_ms": None, "heads": None}
        changed = [name for name, value in pinned.items() if getattr(self, name) != value]
        return [*changed, "latency"] if self.latency == "sentence" else changed

    @classmethod
    def load(cls, config: str | Path | None = None, **flags: Any) -> Self:
        """Merge the TOML file `config` (or LIVESUB_CONFIG), the environment and the `flags` that are not None."""
        variables = read_environment(PREFIX)
        config_variable = variables.pop("config", None)
        path_settings = [
            name for name, field in cls.model_fields.items() if Path in (field.annotation, *get_args(field.annotation))
        ]
        file_values = read_toml(Path(path), path_settings) if (path := config or config_variable) else {}
        flag_values = {
            "from" if name == "source" else name: value for name, value in flags.items() if value is not None
        }
        return cls.validate_values(file_values | variables | flag_values)

    @classmethod
    def validate_values(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            name, *nested_location = details["loc"]
            if details["type"] == "extra_forbidden" and not nested_location:
                raise UsageError(f"unknown setting {name!r} (or {PREFIX}{str(name).upper()})") from None
            raise UsageError(f"setting {format_validation_error(error)}") from None

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = str(values.get("preset")).strip().lower()
        return PRESETS[name] | values | {"preset": name} if name in PRESETS else values

    @field_validator("source", mode="before")
    @classmethod
    def _parse_source_languages(cls, value: Any) -> Any:
        if not isinstance(names := parse_list(value), list | tuple):
            return value
        if [str(name).strip().lower() for name in names] == [AUTO]:
            return AUTO
        return ",".join(dict.fromkeys(parse_language(str(name)) for name in names or [""]))

    @field_validator("to", mode="before")
    @classmethod
    def _parse_target_languages(cls, value: Any) -> Any:
        if not isinstance(names := parse_list(value), list | tuple):
            return value
        return list(dict.fromkeys(parse_target_language(str(name)) for name in names if str(name).strip()))

    @field_validator("allow_hosts", "server_names", "allow_origins", mode="before")
    @classmethod
    def _split_list(cls, value: Any) -> Any:
        return parse_list(value)

    @field_validator("allow_hosts")
    @classmethod
    def _validate_host_patterns(cls, hosts: list[str]) -> list[str]:
        if not all(re.fullmatch(r"((\*\.)?[\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?", host) for host in hosts):
            raise ValueError("give name, name:port, *.domain or [IPv6 address], separated by commas")
        return hosts

    @field_validator("allow_origins")
    @classmethod
    def _normalize_origins(cls, origins: list[str]) -> list[str]:
        """Convert `origins` to the form of a browser's Origin header: lower case, without a default port."""
        if not all(re.fullmatch(r"(?i)https?://[^/*@\s]+/?", origin) for origin in origins):
            raise ValueError("each origin must be a scheme and a host, such as https://player.example")
        return [re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", origin.lower().rstrip("/")) for origin in origins]

    @field_validator("send_token", "watch_key")
    @classmethod
    def _require_distinct_token(cls, token: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if token and token in (info.data.get("operate_token"), info.data.get("send_token")):
            raise ValueError("it must differ from the other tokens")
        return token

    @field_validator("tls_key", "nats_key")
    @classmethod
    def _require_certificate(cls, key: Path | None, info: ValidationInfo) -> Path | None:
        if key and not info.data.get(certificate_setting := str(info.field_name).replace("key", "cert")):
            raise ValueError(f"the key needs {certificate_setting}")
        return key

    @field_validator("sessions")
    @classmethod
    def _validate_sessions(cls, plans: list[Plan]) -> list[Plan]:
        if len({plan.id for plan in plans if plan.id and plan.feed}) < len(plans):
            raise ValueError("each session needs a feed and a unique id")
        return plans

    @field_validator(
        "policy", "latency", "engine", "device", "precision", "store", "log_level", "log_format", mode="before"
    )
    @classmethod
    def _normalize_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("policy")
    @classmethod
    def _validate_policy(cls, value: str) -> str:
        if not re.fullmatch(r"alignatt|paper|agreement|hold:[0-9]{1,2}", value):
            raise ValueError(f"{value!r} is not alignatt, paper, agreement or hold:K")
        return value
