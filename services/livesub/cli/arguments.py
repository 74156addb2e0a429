"""The argument parser. It has no slow imports, and leaves validation and defaults to `Settings`."""

import argparse
from pathlib import Path
from typing import NoReturn

SERVICES = ("asr", "aligner", "mt-engine", "policy", "publisher", "gateway")


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def create_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog="livesub", description="Live speech translation whose subtitles never change once shown."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        _add_settings_arguments(command)
        return command

    translate = add_command("translate", "Translate a file, a stream or timed text.")
    translate.add_argument("input", metavar="INPUT", help="media file, URL, - for standard input, .srt, .vtt or .tsv")
    translate.add_argument(
        "--format",
        type=str.lower,
        choices=("text", "jsonl", "srt", "vtt", "ttml"),
        help="default: by -o's name, or text",
    )
    translate.add_argument("-o", "--output", metavar="PATH", help="write here; {lang} in it gives a file per language")
    translate.add_argument("--overwrite", action="store_true", help="let -o replace a file")
    translate.add_argument("--track", type=int, metavar="N", help="which audio track, from 1")
    translate.add_argument("--channel", type=int, metavar="N", help="which channel, from 1 (their mix)")
    translate.add_argument("--realtime", action="store_true", help="play a file in real time, as if live")
    translate.add_argument(
        "--trace", action="store_true", help="print each token's attended source word, and if it is held"
    )

    _add_server_arguments(add_command("serve", "Run every service in one process."))
    service = add_command("service", "Run one service on a NATS server.")
    service.add_argument("name", metavar="NAME", choices=SERVICES, help=", ".join(SERVICES))
    _add_server_arguments(service)
    doctor = add_command("doctor", "Check the hardware, the models and NATS, and whether this machine keeps up.")
    doctor.add_argument("input", metavar="INPUT", nargs="?", help="speech to time (a 25 s English clip)")
    _add_calibrate_arguments(
        add_command("calibrate", "Find the attention heads of a translator that follow the source.")
    )
    _add_eval_arguments(add_command("eval", "Score quality and lag on a data set in the IWSLT long-form layout."))
    return parser


def _add_calibrate_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("mt_model", metavar="MODEL", help="hub name or directory")
    add("--text", metavar="FILE", type=Path, help="rows of source, target and optionally links (built-in sentences)")
    add("--limit", metavar="N", type=int, default=300, help="use the first N rows (300)")
    add("--check", action="store_true", help="write nothing: report the current heads' accuracy on --text")
    add("-o", "--output", metavar="FILE", type=Path, help="the head file (in heads_dir)")


def _add_eval_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", metavar="DATASET", type=Path, help="directory with audio-segments.yaml, ref/ and audio/")
    add("--input", type=str.lower, choices=("audio", "text"), help="text skips recognition (audio if there is any)")
    add("--talks", metavar="LIST", help="by position, such as 1,3,5-9 (all)")
    add(
        "--sweep",
        metavar="SETTING=A,B",
        action="append",
        default=[],
        help="policy, latency or chunk-ms; repeat to cross",
    )
    add("--realtime", action="store_true", help="play in real time, to measure wall-clock lag")
    add("--cache-drafts", action="store_true", help="reuse drafts between settings and runs")
    add("--comet", action="store_true", help="also XCOMET-XL, which needs the comet extra")
    add("--log", metavar="FILE", type=Path, help="run nothing: score this SimulEval or OmniSTEval log")
    add("--json", action="store_true", help="print the scores as JSON")
    add(
        "-o",
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("livesub-eval"),
        help="logs and plots; a rerun resumes from it",
    )


def _add_settings_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("settings", "Also read from LIVESUB_* variables and from --config.").add_argument
    add("--to", metavar="LANGS", help="target languages, such as de,zh")
    add("--from", dest="source", metavar="LANGS", help="the languages spoken, as in en,de, or auto (en)")
    add("--latency", metavar="low|high|sentence", help="how long words may wait for context (low)")
    add("--chunk-ms", metavar="N", help="audio per step (by latency)")
    add("--policy", metavar="NAME", help="alignatt (default), paper, agreement or hold:K")
    add("--glossary", metavar="FILE", help="CSV or TSV of names, terms and their translations")
    add("--blocklist", metavar="FILE", help="words and phrases to mask, one a line")
    add("--preset", metavar="paper", help="the paper's three models and rule, unless set otherwise")
    add("--asr-model", metavar="M", help="hub name or directory (by machine)")
    add("--mt-model", metavar="M", help="hub name or directory (by machine and languages)")
    add("--aligner-model", metavar="M", help="hub name or directory of a forced aligner")
    add("--engine", metavar="torch|vllm", help="for decoder-only translators (vllm on a GPU, if installed)")
    add("--asr-backend", metavar="transformers|qwen-asr", help="what runs the Qwen speech models")
    add("--heads", metavar="FILE", help="the translator's head file")
    add("--device", metavar="cpu|cuda")
    add("--precision", metavar="int8|bfloat16|float32")
    add("--threads", metavar="N", help="CPU threads for each model")
    add("--nats", metavar="URL", help="NATS server with JetStream (none: in process)")
    add("--nats-creds", metavar="FILE", help="NATS credentials file")
    add("--nats-ca", metavar="FILE", help="use TLS to NATS, and trust these PEM certificates")
    add("--config", metavar="FILE", help="TOML file of settings")
    add("--log-format", metavar="text|json", help="json: an object a line, with trace ids")
    add("--log-level", metavar="LEVEL", help="debug, info (default), warning or error")


def _add_server_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--host", help="address to listen on (127.0.0.1); others need LIVESUB_OPERATE_TOKEN")
    add("--operate-token-file", metavar="FILE", help="contains that token; created if missing")
    add("--tls-cert", metavar="FILE", help="PEM certificate chain, for HTTP and gRPC (no TLS)")
    add("--tls-key", metavar="FILE", help="its key, unless that is in the same file")
    add("--server-names", metavar="NAMES", help="DNS names that clients use (localhost)")
    add("--allow-origins", metavar="ORIGINS", help="other sites whose pages may call the API")
    add("--allow-hosts", metavar="HOSTS", help="hosts that API callers may make the server contact (none)")
    add("--output-dir", metavar="DIR", help="directory for API callers' file outputs (none)")
    add("--state-dir", metavar="DIR", help="where sessions are stored without NATS (~/.local/state/livesub/PORT)")
    add("--store", metavar="disk|memory", help="memory: store nothing, and lose sessions at a restart (disk)")
    add("--port", help="HTTP port (8080)")
    add("--tcp-port", metavar="PORT", help="accept whisper_streaming's raw audio, on loopback (off)")
    add("--simulstream-log", metavar="FILE", help="append simulstream's scoring log (off)")
    add("--grpc-port", metavar="PORT", help="gRPC port (50051; a standalone publisher, 50052)")
    add("--health-port", metavar="PORT", help="serve /healthz and /metrics here, without a token (off)")
