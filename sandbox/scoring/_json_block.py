"""The JSON block of an answer, wherever the model put it."""

import json
import re
from typing import Any

_OPENING = re.compile(
    r"""
      (?P<fence>`{3,}+) (?P<json>(?i:json\w*+)?\s*+(?=[\[{]))?
    | \A\s*+(?=\[\s*+[\["\]])       # a list counts only at the start, as prose has brackets too
    | (?=(?:\[\s*+)?\{\s*+")
    """,
    re.VERBOSE,
)
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(?P<open>[\[{])|(?P<close>[\]}])', re.DOTALL)


def json_block(text: str) -> Any:
    """The last fenced block, else the last bare one. `ValueError` says why there is none.

    A model that corrects itself puts its final answer last, so an earlier block never stands in.
    """
    block = _last_block(text)
    try:
        return json.loads(block or text, strict=False)  # models leave line breaks in strings
    except (ValueError, RecursionError) as error:
        if block is None:
            raise ValueError("the answer has no JSON block") from None
        raise ValueError(f"the answer's JSON block is not valid: {error}") from None


def _last_block(text: str) -> str | None:
    fenced = bare = None
    position, in_fence = 0, False
    while match := _OPENING.search(text, position):
        start = position = match.end()
        if match["fence"]:
            in_fence = not in_fence
            if in_fence and match["json"] is not None:
                fenced = text[start : (position := _end(text, start))]
        else:
            bare = text[start : (position := _end(text, start))]
    return fenced or bare


def _end(text: str, start: int) -> int:
    """Just past the bracket that closes the one at `start`."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += bool(token["open"]) - bool(token["close"])
        if depth == 0:
            return token.end()
    return len(text)
