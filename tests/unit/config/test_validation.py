import pytest
from pydantic import TypeAdapter

from livesub.config.plans import Plan
from livesub.config.validation import convert_validation_error, validate_model
from livesub.errors import UsageError


def test_error_names_location_and_omits_input():
    with pytest.raises(UsageError, match=r"^feed\.track: Input should be a valid integer[^\n]*$") as raised:
        validate_model(Plan, {"feed": {"url": "x", "track": "hunter2"}})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (None, {}, "Input should be a valid list"),
        ([1, None], {"prefix": "a.json: "}, "a.json: 1: Input should be a valid integer"),
        ([None], {"max_length": 8}, "0: Input"),
        ([None], {"format_location": lambda loc: f"row {loc[0] + 1}"}, "row 1: Input should be a valid integer"),
    ],
)
def test_conversion_applies_prefix_length_and_location_format(value, options, expected):
    with pytest.raises(UsageError) as raised, convert_validation_error(**options):
        TypeAdapter(list[int]).validate_python(value)
    assert str(raised.value) == expected
