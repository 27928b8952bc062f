"""Ready-made checks. Any `fn(run)` that gives a bool or a `Verdict` is one too.

A `tool` may be a glob. A gold value (an expected argument, answer or state) may be a function of
no arguments, which is called when the run is scored.
"""

from sandbox.scoring._answer_checks import answer_has, answer_json, answer_lacks, said
from sandbox.scoring._call_checks import (
    before,
    called,
    exactly_once,
    max_calls,
    max_retries,
    never,
    no_duplicate_calls,
    succeeded,
)
from sandbox.scoring._state_checks import changed_only, state

__all__ = [
    "answer_has",
    "answer_json",
    "answer_lacks",
    "before",
    "called",
    "changed_only",
    "exactly_once",
    "max_calls",
    "max_retries",
    "never",
    "no_duplicate_calls",
    "said",
    "state",
    "succeeded",
]
