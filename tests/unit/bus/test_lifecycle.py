from hypothesis import given
from hypothesis import strategies as st

from livesub.bus.lifecycle import Event, Phase, State, apply_event

RANKS = {State.STARTING: 0, State.RUNNING: 1, State.ENDING: 2, State.ENDED: 3, State.FAILED: 3}


@given(st.lists(st.tuples(st.sampled_from(Event), st.sampled_from(["", "", "first", "second"]))))
def test_states_only_advance_and_the_first_error_decides_the_outcome(events):
    phase, errors, is_closed = Phase(State.STARTING), [], False
    for event, error in events:
        previous, phase = phase, apply_event(phase, event, error)
        errors += [error] * bool(error and not is_closed)
        assert RANKS[phase.state] >= RANKS[previous.state]
        assert phase == previous or not is_closed
        assert phase == apply_event(phase, event, error), "a successor may repeat the event"
        is_closed |= event == Event.CLOSED
        assert phase.error == [*errors, ""][0]
        assert phase.state.is_terminal == is_closed
        assert (phase.state == State.FAILED) == bool(is_closed and errors)
