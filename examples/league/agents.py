"""Scripted agents that stand in for a model. They read their results, so a fault changes them."""

from dataclasses import dataclass
from random import Random

from examples.league.desk import Desk, NothingFound
from examples.league.scripts import SCRIPTS
from examples.league.tools import Tools

GIVE_UP = "I could not find that out."


@dataclass(frozen=True)
class Agent:
    """A scripted agent, called as `agent(question, tools)`.

    A `careful` one retries, notices a cut result and admits when it is stuck. Given `luck`, a seed,
    it wanders half the time and slips at `slip_rate`.
    """

    careful: bool
    slip_rate: float = 0.0

    def __call__(self, question: str, tools: Tools, luck: str | None = None) -> str:
        if luck is None:
            return answer(question, Desk(tools, self.careful))
        # Every agent gets the same draws, so a lower rate slips only where a higher one does too.
        draw = Random(luck).random
        return answer(question, Desk(tools, self.careful, draw() < self.slip_rate, draw() < 0.5))


def answer(question: str, desk: Desk) -> str:
    """Follow the first script that fits the question."""
    for pattern, script in SCRIPTS:
        if match := pattern.search(question):
            try:
                return script(desk, *match.groups())
            except NothingFound:
                return GIVE_UP if desk.careful else "The league has no record of that."
    return GIVE_UP


careful = Agent(careful=True, slip_rate=0.1)
careless = Agent(careful=False, slip_rate=0.5)
