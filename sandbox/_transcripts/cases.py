"""Cases from logged runs, and a sample that covers what the runs did."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sandbox._trace import Step

Entry = dict[str, Any]  # a case, as a case file holds it


def case_of(name: str, turns: list[str], steps: Sequence[Step], is_whole: bool) -> Entry:
    """Its second tag is its shape: the tools that wrote, or else those that read."""
    writes = [step.tool for step in steps if step.write]
    tools = list(dict.fromkeys(writes or (step.tool for step in steps)))
    kind = "writes" if writes else "reads"
    tags = [kind, f"{kind}:{'+'.join(sorted(tools)) or 'nothing'}"]
    tags += ["error"] if any(step.status == "error" for step in steps) else []
    return {
        "id": name,
        "input": {"message": turns[0], "turns": turns},
        "expected": {"must_call_tools": tools} if tools else {"must_not_call_tools": ["*"]},
        "tags": tags if is_whole else [*tags, "incomplete"],
    }


def shape_of(case: Entry) -> str:
    return str(case["tags"][1])


def sample_of(cases: list[Entry], size: int) -> list[Entry]:
    """One of each shape, then the runs with an error, then the rest in proportion to its shape."""
    sizes, places, covered = Counter(map(shape_of, cases)), Counter[str](), set[str]()
    ranks = {}
    # Where there is no room for every shape, each tool that writes still gets one.
    for case in sorted(cases, key=_preference):
        shape, tags, tools = shape_of(case), case["tags"], _tools(case)
        is_new = "writes" in tags and not covered.issuperset(tools)
        covered.update(tools)
        later = places[shape] > 0
        is_urgent = "error" in tags if later else is_new
        ranks[case["id"]] = later, not is_urgent, (places[shape] + 0.5) / sizes[shape]
        places[shape] += 1
    taken = set(sorted(ranks, key=ranks.__getitem__)[:size])
    return [case for case in cases if case["id"] in taken]


def _preference(case: Entry) -> tuple[Any, ...]:
    tags = case["tags"]
    return "reads" in tags, -len(_tools(case)), "incomplete" in tags, "error" not in tags


def _tools(case: Entry) -> list[str]:
    return list(case["expected"].get("must_call_tools", ()))
