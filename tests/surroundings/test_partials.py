"""A partial that binds a tool's data, as the tools of AgentDojo and tau-bench are bound."""

import functools
import json
from dataclasses import dataclass, field

import pytest

from tests.surroundings.comparison import Call, Scenario, compare


@dataclass
class Account:
    sent: list = field(default_factory=list)


def pay(data, amount):
    (data["sent"] if type(data) is dict else getattr(data, "sent", data)).append(amount)


def total(data):
    return sum(data["sent"] if type(data) is dict else getattr(data, "sent", data))


def tools(state):
    return {tool.__name__: functools.partial(tool, data=state["data"]) for tool in (pay, total)}


@pytest.mark.parametrize("with_world", [False, True])
@pytest.mark.parametrize("shape", [list, Account, lambda sent: {"sent": sent}])
def test_data_that_is_bound_by_keyword_is_no_argument(cassette, shape, with_world):
    look = Call("total", (), {})
    calls = [look, Call("pay", (), {"amount": 30}), look, Call("pay", (), {"amount": 5}), look]
    ours, other = (
        Scenario(str(first), lambda first=first: {"data": shape([first])}, tools, calls)
        for first in (1, 2)
    )
    assert not any(compare(ours, other, cassette, with_world=with_world))
    lines = cassette.read_text().splitlines()
    assert not any("data" in json.loads(line).get("args", ()) for line in lines)
