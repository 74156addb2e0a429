"""Resolves a model name to a directory, downloading from the Hugging Face hub if necessary."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from livesub.errors import LivesubError
from livesub.models.catalogue import CatalogueEntry

log = logging.getLogger(__name__)

METADATA_PATTERNS = ["*.json", "*.jinja", "*.model", "*.spm", "merges.txt", "vocab.txt"]
GATED_MODEL_HELP = ": to get it, accept any terms on its hub page, then set HF_TOKEN or run `hf auth login`"


class ModelUnavailableError(LivesubError):
    """The hub denies access to the model, or is unreachable while the model is not cached."""


def fetch_model(entry: CatalogueEntry) -> Path:
    if Path(entry.name).is_dir():
        return Path(entry.name)
    try:
        return _download_snapshot(entry)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        http_error = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not isinstance(http_error, HfHubHTTPError):
            raise ModelUnavailableError(f"{entry.name} is not cached and the hub cannot be reached") from error
        status = http_error.response.status_code
        error_class = ModelUnavailableError if status in (401, 403, 404) else LivesubError
        is_gated = isinstance(http_error, GatedRepoError) or (entry.may_be_gated and status in (401, 403))
        raise error_class(f"the hub answers {status} for {entry.name}{GATED_MODEL_HELP if is_gated else ''}") from error
    except ValueError as error:
        raise LivesubError(f"{entry.name} is neither a directory nor a model name") from error


def _download_snapshot(entry: CatalogueEntry) -> Path:
    """Try each weight pattern in the cache, and then each on the hub."""
    for cached_only, pattern in itertools.product((True, False), entry.weights):
        try:
            directory = snapshot_download(
                entry.name,
                allow_patterns=[*METADATA_PATTERNS, pattern],
                ignore_patterns="*/*",
                local_files_only=cached_only,
            )
        except LocalEntryNotFoundError:
            if not cached_only:
                raise
        else:
            if any(Path(directory).glob(pattern)):
                return Path(directory)
    raise ModelUnavailableError(f"{entry.name} has no weights named {' or '.join(entry.weights)}")


def fetch_first_available[E: CatalogueEntry](role: str, candidates: Sequence[E], reason: str) -> tuple[E, Path]:
    """Fetch the first available candidate. Log one line with `reason` and the errors of the skipped candidates."""
    errors: list[str] = []
    for entry in candidates:
        try:
            directory = fetch_model(entry)
        except ModelUnavailableError as error:
            errors.append(str(error))
        else:
            log.info("%s: %s (%s)", role, entry.name, "; ".join([reason, *errors]))
            return entry, directory
    cause = "; ".join(errors) or "no default fits this machine: name a model, or try --device cpu"
    raise LivesubError(f"no {role}: {cause}")
