"""The states of a session and their transitions. No I/O."""

import enum
from typing import NamedTuple


class State(enum.StrEnum):
    STARTING = "starting"  # Its id is claimed, and its models are loading.
    RUNNING = "running"
    ENDING = "ending"  # Its input has ended, and the last words are being committed.
    ENDED = "ended"
    FAILED = "failed"

    @property
    def is_terminal(self) -> bool:
        return self in (State.ENDED, State.FAILED)


class Event(enum.Enum):
    OPENED = enum.auto()
    INPUT_ENDED = enum.auto()
    CLOSED = enum.auto()


class Phase(NamedTuple):
    state: State
    error: str = ""


def apply_event(phase: Phase, event: Event, error: str = "") -> Phase:
    """A successor may repeat any event, so a state never goes back, and the first error is kept."""
    if phase.state.is_terminal:
        return phase
    error = phase.error or error
    match event:
        case Event.OPENED:
            return Phase(State.RUNNING if phase.state == State.STARTING else phase.state, error)
        case Event.INPUT_ENDED:
            return Phase(State.ENDING, error)
        case Event.CLOSED:
            return Phase(State.FAILED if error else State.ENDED, error)
