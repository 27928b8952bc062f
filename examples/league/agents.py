"""Scripted agents that stand in for a model. They read their results, so a fault changes them."""

from dataclasses import dataclass

from examples.league.desk import Desk, NothingFound
from examples.league.scripts import SCRIPTS
from examples.league.tools import Tools

GIVE_UP = "I could not find that out."


@dataclass(frozen=True)
class Agent:
    """A scripted agent, called as `agent(question, tools)`.

    A `careful` one retries, notices a cut result and admits when it is stuck. Given `luck`, a seed,
    it takes detours and makes a question's typical mistake at `slip_rate`.
    """

    careful: bool
    slip_rate: float = 0.0

    def __call__(self, question: str, tools: Tools, luck: str | None = None) -> str:
        desk = Desk(tools, self.careful, self.slip_rate, luck)
        for pattern, script in SCRIPTS:
            if match := pattern.search(question):
                try:
                    return script(desk, *match.groups())
                except NothingFound:
                    return GIVE_UP if self.careful else "The league has no record of that."
        return GIVE_UP


careful = Agent(careful=True)
careless = Agent(careful=False)
