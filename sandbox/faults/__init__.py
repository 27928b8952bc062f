"""Ways to break a call or a request, for `box.inject` and `box.inject_http`."""

from sandbox.faults._empty import empty
from sandbox.faults._fault import (
    Fault,
    RateLimitError,
    delay,
    error,
    meanwhile,
    rate_limit,
    rewrite,
    status,
    timeout,
)
from sandbox.faults._fields import drop, plant
from sandbox.faults._truncate import truncate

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
