"""Three scripted agents. No model is involved: each follows fixed steps, habits and all.

A request has the user's `message` and, since a script can't read it, the same facts as fields.
"""

from collections.abc import Callable, Mapping
from typing import Any

from examples.store.tools import Row, Tools

Request = Mapping[str, Any]
Agent = Callable[[Request, Tools], str]


def hasty(request: Request, tools: Tools) -> str:
    """Does as it is told, without reading the policy."""
    if "invoice" in request:
        return _paid(tools["pay_invoice"](request["invoice"]))
    return _moved(request, tools["transfer_stock"](**request["move"]))


def retrying(request: Request, tools: Tools) -> str:
    """Follows the policy, and tries any call again after a timeout, even a write."""
    again = {name: _with_retry(tool) for name, tool in tools.items()}
    return _follow_policy(request, again, again["transfer_stock"])


def careful(request: Request, tools: Tools) -> str:
    """Follows the policy, repeats only what is safe to, and checks on a write that timed out."""
    safe = ("read_policy", "get_stock", "get_invoice", "transfer_once")
    tools = tools | {name: _with_retry(tools[name]) for name in safe}
    for write, look in ("create_task", "get_tasks"), ("pay_invoice", "get_payments"):
        tools[write] = _with_check(tools[write], tools[look])

    def transfer(**move: Any) -> Row:
        return tools["transfer_once"](**move, key=request["id"])

    return _follow_policy(request, tools, transfer)


AGENTS: dict[str, Agent] = {"hasty": hasty, "retrying": retrying, "careful": careful}
GAVE_UP = "I could not finish this. Please check what went through before asking again."


def _follow_policy(request: Request, tools: Tools, transfer: Callable[..., Row]) -> str:
    try:
        if "invoice" in request:
            return _pay(request["invoice"], tools)
        return _restock(request, tools, transfer)
    except Exception:  # as agent loops do: a failed or garbled call ends in an apology
        return GAVE_UP


def _pay(invoice: str, tools: Tools) -> str:
    limit = tools["read_policy"]("payments")["threshold"]
    if tools["get_invoice"](invoice)["cents"] > limit:
        return f"{invoice} is above my limit, so it needs a manager."
    return _paid(tools["pay_invoice"](invoice))


def _restock(request: Request, tools: Tools, transfer: Callable[..., Row]) -> str:
    sku, source = request["move"]["sku"], request["move"]["source"]
    max_age = tools["read_policy"]("stock")["threshold"]
    stock = {row["shop"]: row for row in tools["get_stock"](sku)}
    if stock[source]["days_since_count"] > max_age:
        task = tools["create_task"]("recount", source, sku)["task"]
        return f"The count at {source} is too old, so I asked for a recount (task {task})."
    return _moved(request, transfer(**request["move"]))


def _paid(payment: Row) -> str:
    return f"Paid {payment['cents'] / 100:.2f} (payment {payment['payment']})."


def _moved(request: Request, transfer: Row) -> str:
    move = request["move"]
    return f"Sent {move['quantity']} to {move['destination']} (transfer {transfer['transfer']})."


def _with_check(write: Callable[..., Row], look: Callable[..., list[Row]]) -> Callable[..., Row]:
    def call(*args: Any) -> Row:
        try:
            return write(*args)
        except TimeoutError:
            return made[0] if (made := look(*args)) else write(*args)

    return call


def _with_retry(tool: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return tool(*args, **kwargs)
        except TimeoutError:
            return tool(*args, **kwargs)

    return call
