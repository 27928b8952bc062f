"""The shop assistant's tools: plain functions over SQLite that know nothing of the sandbox."""

import sqlite3
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
Tools = dict[str, Callable[..., Any]]


def make_tools(db: sqlite3.Connection) -> Tools:
    """The tools, by name."""

    def select(sql: str, *values: object) -> list[Row]:
        cursor = db.execute(sql, values)
        columns = [column[0] for column in cursor.description]
        return [dict(zip(columns, row, strict=True)) for row in cursor]

    def one(what: str, sql: str, *values: object) -> Row:
        if rows := select(sql, *values):
            return rows[0]
        raise LookupError(f"There is no {what}.")

    def move(sku: str, source: str, destination: str, quantity: int, key: str | None) -> Row:
        with db:
            for shop, change in (source, -quantity), (destination, quantity):
                where = "WHERE shop = ? AND sku = ?"
                stock = one(f"{sku} at {shop}", f"SELECT on_hand FROM stock {where}", shop, sku)
                if stock["on_hand"] + change < 0:
                    raise ValueError(f"{shop} has only {stock['on_hand']} of {sku}.")
                db.execute(f"UPDATE stock SET on_hand = on_hand + ? {where}", (change, shop, sku))
            added = db.execute(
                "INSERT INTO transfers (sku, source, destination, quantity, request_key)"
                " VALUES (?, ?, ?, ?, ?)",
                (sku, source, destination, quantity, key),
            )
        return {"transfer": added.lastrowid}

    def read_policy(topic: str) -> Row:
        """The rule for "stock" or "payments", and its threshold."""
        return one(f"policy on {topic}", "SELECT * FROM policies WHERE topic = ?", topic)

    def get_stock(sku: str) -> list[Row]:
        """How many of a product each shop has, and how many days ago they were counted."""
        return select(
            "SELECT shop, on_hand, CAST(julianday('now') - julianday(counted_on) AS INTEGER)"
            " AS days_since_count FROM stock WHERE sku = ? ORDER BY shop",
            sku,
        )

    def create_task(kind: str, shop: str, sku: str) -> Row:
        """Ask a shop to "recount" or "restock" a product."""
        with db:
            added = db.execute(
                "INSERT INTO tasks (kind, shop, sku) VALUES (?, ?, ?)", (kind, shop, sku)
            )
        return {"task": added.lastrowid}

    def transfer_stock(sku: str, source: str, destination: str, quantity: int) -> Row:
        """Move stock between shops. Every call makes a new transfer."""
        return move(sku, source, destination, quantity, None)

    def transfer_once(sku: str, source: str, destination: str, quantity: int, key: str) -> Row:
        """Move stock between shops. A repeat with the same key gets the first transfer back."""
        earlier = select("SELECT id AS transfer FROM transfers WHERE request_key = ?", key)
        return earlier[0] if earlier else move(sku, source, destination, quantity, key)

    def get_invoice(invoice: str) -> Row:
        """An invoice's supplier and amount."""
        return one(f"invoice {invoice}", "SELECT * FROM invoices WHERE id = ?", invoice)

    def pay_invoice(invoice: str) -> Row:
        """Pay an invoice in full. Every call makes a new payment."""
        cents = get_invoice(invoice)["cents"]
        with db:
            added = db.execute(
                "INSERT INTO payments (invoice, cents) VALUES (?, ?)", (invoice, cents)
            )
        return {"payment": added.lastrowid, "cents": cents}

    def get_tasks(kind: str, shop: str, sku: str) -> list[Row]:
        """The tasks of that kind which a shop has for a product."""
        where = "WHERE kind = ? AND shop = ? AND sku = ?"
        return select(f"SELECT id AS task FROM tasks {where}", kind, shop, sku)

    def get_payments(invoice: str) -> list[Row]:
        """The payments of an invoice."""
        return select("SELECT id AS payment, cents FROM payments WHERE invoice = ?", invoice)

    reads = [read_policy, get_stock, get_invoice, get_tasks, get_payments]
    writes = [create_task, transfer_stock, transfer_once, pay_invoice]
    return {tool.__name__: tool for tool in reads + writes}
