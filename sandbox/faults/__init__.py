"""Ways to break a call, for `box.inject(tool, fault)`. No fault ever reaches a cassette."""

from sandbox.faults._empty import empty
from sandbox.faults._fault import Fault, RateLimitError, delay, error, rate_limit, rewrite, timeout
from sandbox.faults._truncate import truncate

__all__ = [
    "Fault",
    "RateLimitError",
    "delay",
    "empty",
    "error",
    "rate_limit",
    "rewrite",
    "timeout",
    "truncate",
]
