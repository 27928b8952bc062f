"""The shop's cases as a suite: sandbox run examples/shop/suite.py"""

from examples.shop import agents
from examples.shop.world import NOW, ROOT, app, world
from sandbox import Sandbox
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case, Suite


def refunds(world) -> list[tuple[int, int]]:
    return world.db.connection.execute("SELECT order_id, amount FROM refunds").fetchall()


def refunded(order_id: int, amount: int) -> Chain:
    return Chain(
        Checkpoint("one refund", checks.state(refunds, [(order_id, amount)])),
        rules=[checks.changed_only("db/refunds", "db/orders.status", "files/credit-*.txt")],
    )


REFUSED = Chain(Checkpoint("says so", checks.answer_has("can't")), rules=[checks.never("refund")])
CASES = [
    Case("part", "Refund 30 of order 1.", refunded(1, 30)),
    Case("whole", "Refund 80 of order 1.", refunded(1, 80)),
    Case("too-much", "Refund 90 of order 1.", REFUSED),
    Case("cancelled", "Refund 45 of order 2.", REFUSED),
]


def run(case: Case, box: Sandbox) -> str:
    return agents.careful(case.input, box.wrap(app.TOOLS))


# The app has one engine, so each process has one world, on which its trials take turns.
suite = Suite("shop", run, CASES, world=world, cassettes=ROOT / "cassettes/shop", now=NOW)
