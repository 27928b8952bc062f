"""Frameworks' own tools. Each adapter is loaded only when such a tool is passed."""

from collections.abc import Callable
from typing import Any

from sandbox._values.gate import Gate

Adapter = Callable[[Any, Gate], Any]


def adapter_for(tool: object) -> Adapter | None:
    """The function that wraps `tool`, if it belongs to a framework."""
    return None
