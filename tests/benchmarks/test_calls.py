"""How the benchmark of tool calls judges a reply."""

import pytest

from benchmarks.calls import is_right

TRIP = {"name": "trip", "arguments": {"to": ["New York", "NYC"], "days": [1]}, "optional": ["days"]}
CLOCK = {"name": "clock", "arguments": {}, "optional": []}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.mark.parametrize(
    ("calls", "expected", "right"),
    [
        ([call("clock"), call("trip", to="new york.")], [TRIP, CLOCK], True),
        ([], [], True),
        ([call("clock")], [], False),
        ([call("clock"), call("clock")], [TRIP, CLOCK], False),
        ([call("trip", days=1)], [TRIP], False),
        ([call("trip", to="NYC", days="1")], [TRIP], False),
        ([call("trip", to="NYC", by="air")], [TRIP], False),
        ([{"name": "clock", "arguments": "{"}], [CLOCK], False),
    ],
)
def test_a_reply_is_right_only_with_exactly_the_expected_calls(calls, expected, right):
    assert is_right(calls, expected) == right
