"""Live speech translation whose subtitles never change once shown."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from livesub.api import Livesub, translate
    from livesub.client import Client

__all__ = ["Client", "Livesub", "translate"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `livesub --help` stays quick and a client loads no models."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("livesub.client" if name == "Client" else "livesub.api"), name)
