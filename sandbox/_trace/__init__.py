"""What the agent saw, in memory and on disk."""

from sandbox._trace.entries import Entry, to_step
from sandbox._trace.saved import SavedStep, load_step, load_value, save_steps, save_value
from sandbox._trace.trace import Trace

__all__ = [
    "Entry",
    "SavedStep",
    "Trace",
    "load_step",
    "load_value",
    "save_steps",
    "save_value",
    "to_step",
]
