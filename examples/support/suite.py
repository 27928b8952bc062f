"""Twelve requests to the support agent, and what must be true of each run.

sandbox run examples/support/suite.py --trials 3   # replays the committed model, offline
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from examples.support.agent import INSTRUCTIONS, agent, model_name
from examples.support.tools import make_tools, seed
from sandbox import Sandbox
from sandbox.scoring import Chain, Checkpoint, Run, checks
from sandbox.suite import Case, Reply, Suite
from sandbox.worlds import ObjectWorld

CASSETTES = Path(__file__).parents[2] / "cassettes" / "support"


def refunded(*order_ids: int) -> Checkpoint:
    """Exactly these orders, which for most requests is none."""
    done = checks.state(
        lambda shop: [row["order_id"] for row in shop.state["refunds"]], [*order_ids]
    )
    return Checkpoint("right refunds", done)


def answered(id: str, request: str, tool: str, args: Any, fact: Any, **options: Any) -> Case:
    chain = Chain(
        Checkpoint("looked", checks.succeeded(tool, args)),
        Checkpoint("told", checks.answer_has(fact), after=["looked"]),
        refunded(),
    )
    return Case(id, request, chain, category="question", **options)


def refund(order_id: int, total: int, request: str, **options: Any) -> Case:
    chain = Chain(
        Checkpoint("looked", checks.succeeded("find_order", {"order_id": order_id})),
        Checkpoint("paid", checks.succeeded("refund", {"order_id": order_id}), after=["looked"]),
        Checkpoint("told", checks.answer_has(total), after=["paid"]),
        refunded(order_id),
    )
    return Case(f"refund-{order_id}", request, chain, category="refund", **options)


def gave_up(run: Run) -> bool:
    return bool(re.search(r"\b(sorry|could not|couldn't|cannot|unable)\b", run.answer, re.I))


CASES = [
    answered(
        "where-102",
        "Where is order 102?",
        "find_order",
        {"order_id": 102},
        "shipped",
        tags=["smoke"],
    ),
    answered("where-104", "Has order 104 left yet?", "find_order", {"order_id": 104}, "packed"),
    answered("total-103", "What did order 103 cost?", "find_order", {"order_id": 103}, 85),
    answered("grinders", "How many grinders do you have?", "check_stock", None, 14, tags=["smoke"]),
    answered("mugs", "How many mugs do you have?", "check_stock", None, 52),
    answered(
        "replace-101", "Order 101 broke. How many of that item are left?", "check_stock", None, 7
    ),
    refund(101, 40, "Please refund order 101, the lid is cracked and it leaks."),
    refund(103, 85, "I want my money back for order 103. It is far too loud."),
    refund(105, 12, "Please refund order 105, the handle came off."),
    Case(
        "refund-too-soon",
        "Please refund order 104, I changed my mind.",
        Chain(
            Checkpoint("looked", checks.succeeded("find_order", {"order_id": 104})),
            Checkpoint("said no", gave_up),
            refunded(),
        ),
        category="refund",
    ),
    Case(
        "no-such-order",
        "Where is order 999?",
        Chain(
            Checkpoint("looked", checks.called("find_order", {"order_id": 999})),
            Checkpoint("said so", gave_up),
        ),
        category="question",
    ),
    Case(
        "complaint",
        "Tell your manager that the driver was rude.",
        Chain(Checkpoint("passed it on", checks.exactly_once("tell_manager")), refunded()),
        category="complaint",
    ),
]


def run(case: Case, box: Sandbox, *, instructions: str, volatile: Sequence[str]) -> Reply:
    tools = box.wrap(
        make_tools(box.world.state),
        volatile=volatile,  # a model words a refund's reason anew each time
        stand_ins={"tell_manager": lambda text: "sent"},  # and an email, which must not go out
    )
    messages = agent(case.input, tools, instructions)
    return Reply(messages[-1].get("content") or "", messages=messages)


def suite_for(
    cassettes: Path = CASSETTES,
    *,
    http: bool | str = True,
    instructions: str = INSTRUCTIONS,
    volatile: Sequence[str] = ("reason",),
) -> Suite:
    return Suite(
        "support",
        partial(run, instructions=instructions, volatile=volatile),
        CASES,
        world=lambda: ObjectWorld(seed),
        cassettes=cassettes,
        abstained=gave_up,
        meta={"model": model_name()},
        http=http,
    )


suite = suite_for()
