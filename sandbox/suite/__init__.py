"""Run each case many times, find where it breaks, and stop a bad change in CI."""

from sandbox.suite._cases.case import Case, Reply
from sandbox.suite._cases.files import load_cases
from sandbox.suite._results.compare import Comparison, compare
from sandbox.suite._results.gate import GateResult, gate
from sandbox.suite._results.results import Results, Summary
from sandbox.suite._results.trial import Trial
from sandbox.suite._running.run import Progress
from sandbox.suite._suite import Suite
from sandbox.suite._sweep.audit import Audit, Mutant
from sandbox.suite._sweep.sweep import Cell, Sweep, Threshold

__all__ = [
    "Audit",
    "Case",
    "Cell",
    "Comparison",
    "GateResult",
    "Mutant",
    "Progress",
    "Reply",
    "Results",
    "Suite",
    "Summary",
    "Sweep",
    "Threshold",
    "Trial",
    "compare",
    "gate",
    "load_cases",
]
