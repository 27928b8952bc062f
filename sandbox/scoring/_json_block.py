"""The JSON block of an answer, wherever the model put it."""

import json
import re
from typing import Any

_FENCED = re.compile(r"```(?:json\w*)?\s*(?=[\[{])", re.IGNORECASE)
_BARE = re.compile(r'\A\s*(?=\[\s*[\[{"\]])|(?=(?:\[\s*)?\{\s*")')
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


def json_block(text: str) -> Any:
    """The last fenced block, else the last bare one. `ValueError` says why there is none.

    A model that corrects itself puts its final answer last, so an earlier block never stands in.
    """
    block = _last(_FENCED, text) or _last(_BARE, text) or text
    try:
        parsed = json.loads(block, strict=False)  # models leave line breaks in strings
    except (ValueError, RecursionError) as error:
        if block is text and not _BARE.search(text):
            raise ValueError("the answer has no JSON block") from None
        raise ValueError(f"the answer's JSON block is not valid: {error}") from None
    return parsed


def _last(opening: re.Pattern[str], text: str) -> str | None:
    span, end = None, 0
    while match := opening.search(text, end):
        span = match.end(), (end := _end(text, match.end()))
    return None if span is None else text[span[0] : span[1]]


def _end(text: str, start: int) -> int:
    """Just past the bracket that closes the one at `start`."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 0:
            return token.end()
    return len(text)
