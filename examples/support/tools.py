"""A small shop's orders, and the tools that its support agent has."""

from collections.abc import Callable
from typing import Any

Tools = dict[str, Callable[..., Any]]


def seed() -> dict[str, Any]:
    rows = [
        (101, "kettle", "delivered", 40),
        (102, "teapot", "shipped", 25),
        (103, "grinder", "delivered", 85),
        (104, "scale", "packed", 30),
        (105, "mug", "delivered", 12),
    ]
    return {
        "orders": {id: {"item": i, "status": status, "total": t} for id, i, status, t in rows},
        "stock": {"kettle": 7, "teapot": 0, "grinder": 14, "scale": 3, "mug": 52},
        "refunds": [],
    }


def make_tools(shop: dict[str, Any]) -> Tools:
    def find_order(order_id: int) -> dict[str, Any]:
        """Look up an order."""
        return shop["orders"].get(order_id) or {"error": "no such order"}

    def check_stock(item: str) -> dict[str, Any]:
        """Count an item in stock."""
        count = shop["stock"].get(item.removesuffix("s"))
        return {"error": "no such item"} if count is None else {"in_stock": count}

    def refund(order_id: int, reason: str) -> dict[str, Any]:
        """Refund a delivered order."""
        order = shop["orders"].get(order_id)
        if not order or order["status"] != "delivered":
            return {"error": "only a delivered order can be refunded"}
        order["status"] = "refunded"
        shop["refunds"].append({"order_id": order_id, "reason": reason})
        return {"refunded": order["total"]}

    def tell_manager(text: str) -> str:
        """Email the manager."""
        raise ConnectionError("This example has no mail server.")

    return {tool.__name__: tool for tool in (find_order, check_stock, refund, tell_manager)}
