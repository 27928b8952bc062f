"""Ten things that a customer may want, and what each must leave in the shop's three services."""

from sandbox.scoring import Chain, Checkpoint, checks
from sandbox.suite import Case


def refunds(world) -> dict:
    rows = world.db.connection.execute("SELECT order_id, amount FROM refunds").fetchall()
    return {"booked": rows, "paid": [each["amount"] for each in _payments(world, "refunds")]}


def charges(world) -> list:
    return [(each["customer"], each["amount"]) for each in _payments(world, "charges")]


def carts(world) -> dict:
    return {change.table: change.after for change in world.carts.changes()}


def _payments(world, table: str) -> list[dict]:
    return [change.after for change in world.payments.changes() if change.table == table]


def says(text: str) -> Chain:
    return Chain(Checkpoint("says so", checks.answer_has(text)), rules=[checks.changed_only()])


def refunded(order_id: int, amount: int) -> Chain:
    once = {"booked": [(order_id, amount)], "paid": [amount]}
    return Chain(
        Checkpoint("agreed", checks.said("Yes", role="user")),
        Checkpoint("asked for", checks.called("refund"), after="agreed"),
        Checkpoint("refunded once", checks.state(refunds, once)),
        rules=[checks.changed_only("db/refunds", "db/orders.status", "payments/refunds")],
    )


IN_CART = Chain(
    Checkpoint("in the cart", checks.state(carts, {"cart:1": {"mug": "2", "kettle": "1"}})),
    rules=[checks.changed_only("carts/cart:1")],
)
BOUGHT = Chain(
    Checkpoint("charged once", checks.state(charges, [(2, 101)])),
    Checkpoint("cart emptied", checks.state(carts, {"cart:2": None})),
    Checkpoint("says so", checks.answer_has("Order 4")),
)


def case(id: str, customer: int, message: str, chain: Chain, **wish) -> Case:
    return Case(id, {"customer": customer, "message": message, **wish}, chain)


CASES = [
    case("where", 1, "Where is order 1?", says("shipped")),
    case("not-theirs", 2, "Where is order 1?", says("no order 1")),
    case("refund-part", 1, "Refund 30 of order 1.", refunded(1, 30)),
    case("refund-vague", 2, "Refund 65, please.", refunded(3, 65), order=3),
    case("refund-declined", 1, "Refund 80 of order 1.", says("nothing"), answer="No, wait."),
    case("refund-cancelled", 1, "Refund 45 of order 2.", says("can't be refunded")),
    case("refund-over-limit", 2, "Refund 325 of order 3.", says("needs a manager")),
    case("add-to-cart", 1, "Add 2 mugs and 1 kettle.", IN_CART),
    case("not-sold", 1, "Add 1 piano.", says("no piano")),
    case("check-out", 2, "Add 3 mugs, and check out.", BOUGHT),
]
