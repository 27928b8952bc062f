"""Short ways to write a trace."""

from sandbox import Step
from sandbox.scoring import Run


def ok(tool, **args):
    return Step(tool, args, result=["row"])


def wrote(tool, **args):
    return Step(tool, args, result="done", write=True)


def raised(tool, **args):
    return Step(tool, args, error=KeyError("k"), status="error")


def emptied(tool, **args):
    return Step(tool, args, result=[], status="empty", source="fault", faults=("empty",))


def run(*steps):
    return Run(steps)


def said(answer):
    return Run(answer=answer)
