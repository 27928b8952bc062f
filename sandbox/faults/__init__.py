"""Ways to break a call, for `box.inject(tool, fault)`. No fault ever reaches a cassette."""

from sandbox.faults._empty import empty
from sandbox.faults._errors import RateLimitError, error, rate_limit, timeout
from sandbox.faults._fault import Fault, delay, rewrite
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
