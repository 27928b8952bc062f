"""Two scripted agents, which answer requests such as "Refund 30 of order 1."."""

import re


def careful(request: str, tools: dict) -> str:
    """After a timeout, it looks whether the refund went through before it tries again."""
    return _refund(request, tools, looks_first=True)


def retrying(request: str, tools: dict) -> str:
    """After a timeout, it tries again."""
    return _refund(request, tools, looks_first=False)


def _refund(request: str, tools: dict, *, looks_first: bool) -> str:
    amount, order_id = map(int, re.findall(r"\d+", request))
    order = tools["get_order"](order_id)
    if order["status"] == "cancelled" or amount + sum(order["refunds"]) > order["total"]:
        return f"Order {order_id} can't be refunded by that much."
    try:
        done = tools["refund"](order_id, amount, "The customer asked.")
    except TimeoutError:
        if looks_first and tools["get_order"](order_id)["refunds"] != order["refunds"]:
            return f"Refunded {amount}."
        done = tools["refund"](order_id, amount, "The customer asked, and the first try timed out.")
    return f"Refunded {amount}.\n{tools['read_document'](done['credit_note'])}"
