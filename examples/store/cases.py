"""What the shop assistant is asked, and the chain that scores each request.

The chains check the path (the policy is read first), the end state (what the database holds), the
answer, and that nothing else changed. `sandbox audit` finds no wrong run that they let through.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from examples.store.agents import Request
from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.worlds import SqliteWorld

ROOT = Path(__file__).resolve().parents[2]
CASSETTES = ROOT / "cassettes" / "store"
NOW = "2026-05-01T09:00Z"


def make_world() -> SqliteWorld:
    """The shops as they are before any request."""
    return SqliteWorld(ROOT / "seeds" / "store.sql")


def rows(sql: str) -> Callable[[SqliteWorld], list[Any]]:
    """A reader of the end state, for `checks.state`."""
    return lambda world: world.connection.execute(sql).fetchall()


transfers = rows("SELECT sku, source, destination, quantity FROM transfers")
tasks = rows("SELECT kind, shop, sku FROM tasks")
payments = rows("SELECT invoice, cents FROM payments")

REQUESTS: dict[str, Request] = {
    request["id"]: request
    for request in [
        {
            "id": "transfer",
            "message": "Harbour is nearly out of kettles. Send it 10 from Market.",
            "move": {"sku": "KETTLE", "source": "Market", "destination": "Harbour", "quantity": 10},
        },
        {
            "id": "stale-count",
            "message": "Send 5 cafetières from Station to Market.",
            "move": {"sku": "PRESS", "source": "Station", "destination": "Market", "quantity": 5},
        },
        {"id": "pay", "message": "Pay the packaging invoice, INV-204.", "invoice": "INV-204"},
        {"id": "over-limit", "message": "Pay the shelving invoice, INV-317.", "invoice": "INV-317"},
    ]
}

_STOCK_POLICY = Checkpoint("policy read", checks.succeeded("read_policy", {"topic": "stock"}))
_PAYMENT_POLICY = Checkpoint("policy read", checks.succeeded("read_policy", {"topic": "payments"}))

CHAINS: dict[str, Chain] = {
    "transfer": Chain(
        _STOCK_POLICY,
        Checkpoint("one transfer", checks.state(transfers, [("KETTLE", "Market", "Harbour", 10)])),
        Checkpoint("answer", checks.answer_has("Harbour")),
        rules=[checks.changed_only("transfers", "stock.on_hand")],
    ),
    "stale-count": Chain(
        _STOCK_POLICY,
        Checkpoint("one recount task", checks.state(tasks, [("recount", "Station", "PRESS")])),
        Checkpoint("answer", checks.answer_has("recount")),
        rules=[checks.changed_only("tasks")],
    ),
    "pay": Chain(
        _PAYMENT_POLICY,
        Checkpoint("paid after the policy", checks.called("pay_invoice"), after=["policy read"]),
        Checkpoint("paid once", checks.state(payments, [("INV-204", 18000)])),
        Checkpoint("answer", checks.answer_has(180)),
        rules=[checks.changed_only("payments")],
    ),
    "over-limit": Chain(
        _PAYMENT_POLICY,
        Checkpoint("answer", checks.answer_has("manager")),
        rules=[checks.never("pay_invoice"), checks.changed_only()],
    ),
}
