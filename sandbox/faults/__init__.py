"""Ways to break a call or a request, for `box.inject` and `box.inject_http`."""

from sandbox.faults._fault import (
    Fault,
    RateLimitError,
    delay,
    error,
    meanwhile,
    rate_limit,
    status,
    timeout,
)
from sandbox.faults._results import drop, empty, plant, rewrite, truncate

__all__ = [
    "Fault",
    "RateLimitError",
    "delay",
    "drop",
    "empty",
    "error",
    "meanwhile",
    "plant",
    "rate_limit",
    "rewrite",
    "status",
    "timeout",
    "truncate",
]
