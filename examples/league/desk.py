"""How a scripted agent calls its tools, and what it makes of a bad result."""

import json
import re
from dataclasses import dataclass
from typing import Any

from examples.league.tools import Tools

ATTEMPTS = 2


class NothingFound(Exception):
    """A tool gave nothing that the agent can use."""


class CutShort(NothingFound):
    """A result was cut to a budget."""


@dataclass(frozen=True)
class Desk:
    """One conversation's tools, and how the agent behaves in it."""

    tools: Tools
    careful: bool
    slips: bool = False  # makes the question's typical mistake
    wanders: bool = False  # takes a harmless detour, as a model does from run to run

    def call(self, tool: str, **args: Any) -> Any:
        """A careful agent tries again after an error or an empty result."""
        for _ in range(ATTEMPTS if self.careful else 1):
            try:
                result = self.tools[tool](**args)
            except Exception:  # as agent loops do, to show the model an error and go on
                continue
            if isinstance(result, str):  # the tools return data, so this is text cut to a budget
                if self.careful:
                    raise CutShort(tool)
                result = _whole_rows(result)
            if result:
                return result
        raise NothingFound(tool)


def _whole_rows(text: str) -> list[Any]:
    return [json.loads(row) for row in re.findall(r"\{[^{}]*\}", text)]
