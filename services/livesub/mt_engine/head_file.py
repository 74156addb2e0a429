"""Head files: per language pair, the attention heads of a model that align the target with the source."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from livesub.config.validation import convert_validation_error
from livesub.errors import UsageError, convert_os_error
from livesub.models.decoding.decoding_state import Head
from livesub.runtime.atomic_file import write_atomically

BUNDLED_HEADS_DIRECTORY = Path(str(files(__package__) / "heads"))


class HeadSet(BaseModel):
    model_config = ConfigDict(extra="forbid")

    origin: str = ""
    query: Literal["own", "predicting"]
    heads: list[tuple[NonNegativeInt, NonNegativeInt]] = Field(min_length=1, max_length=64)
    scores: list[float] = []


class HeadFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1]
    model: str
    pairs: dict[str, HeadSet] = Field(min_length=1)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            with convert_validation_error(f"{path} is not a head file: "):
                return cls.model_validate_json(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {error}") from error

    def write_file(self, path: Path) -> None:
        text = re.sub(r"\n +(?=[\[\]\d])", "", self.model_dump_json(indent=2))  # One line per list.
        with convert_os_error(f"cannot write {path}"):
            write_atomically(path, f"{text}\n".encode())

    @staticmethod
    def get_path(model: str, directory: Path) -> Path:
        name = Path(model).resolve().as_posix() if Path(model).is_dir() else model
        return directory / f"{name.replace('/', '--')}.json"

    @classmethod
    def find_stored(cls, model: str, directory: Path = BUNDLED_HEADS_DIRECTORY) -> Self | None:
        return cls.read_file(path) if (path := cls.get_path(model, directory)).is_file() else None

    def get_head_set(self, source: str, target: str) -> HeadSet:
        """An uncalibrated pair falls back to the first pair, since the best heads vary little by language."""
        return self.pairs.get(f"{source}-{target}") or next(iter(self.pairs.values()))

    def list_heads(self) -> list[Head]:
        return sorted({head for head_set in self.pairs.values() for head in head_set.heads})

    def validate_shape(self, layer_count: int, head_count: int) -> None:
        for layer, head in self.list_heads():
            if layer >= layer_count or head >= head_count:
                raise UsageError(
                    f"head {layer}.{head} is not in a model of {layer_count} layers and {head_count} heads"
                )
